"""Recalls a result from a peer that keeps it, for a peer that is being replayed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from gradnet.coordinator.summons import Summons
from gradnet.protocol.coordinator.members import Validity
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.messages import Commit, Recall
from gradnet.transport.stream import Stream


class Recaller:
    def __init__(self, summons: Summons) -> None:
        self._summons = summons
        self._last_source = ""  # It is asked first, so a frozen peer delays only one result.

    @contextlib.asynccontextmanager
    async def source(self, run: Run, commit: Commit, asker: str) -> AsyncIterator[Stream | None]:
        """A stream on which the result's bytes come, or `None` if no peer has them any more.

        Raises `OSError` if a peer that may have them is silent or may yet return, so that the
        `asker` tries again.
        """
        # The asker gives up after a whole `heartbeat_timeout` of silence.
        limit, silent = run.config.heartbeat_timeout / 2, False
        recall = partial(Recall, step=commit.step, checksum=commit.checksum)
        members = run.members.having(*Validity)  # The oldest are likeliest to have it.
        for member in sorted(members, key=lambda each: each.channel_id != self._last_source):
            if member.channel_id == asker or member.channel_id not in run.members.by_channel:
                continue
            async with self._summons.ask(member.channel_id, recall, limit) as answer:
                if not answer:
                    silent = True
                elif answer.header.second == commit.nbytes:
                    self._last_source = member.channel_id
                    yield answer.stream
                    answer.finished = True
                    return
                else:
                    answer.finished = not answer.header.second
        if not silent and (run.grace.names or run.grace.members_unknown):
            silent = True
            await asyncio.sleep(limit)
        if silent:
            raise ConnectionAbortedError(f"no answer about the result of step {commit.step}")
        yield None
