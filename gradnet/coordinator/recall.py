"""Recalls a result from a peer that keeps it, for a peer that is being replayed."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from gradnet.protocol.actions import Send
from gradnet.protocol.coordinator.members import Validity
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.messages import Commit, Recall
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Stream


class _Answer(NamedTuple):
    stream: Stream
    nbytes: int
    read: "asyncio.Future[bool]"
    """Set once the stream is no longer needed: true if all its bytes were read."""


class Recaller:
    def __init__(self, send: Callable[[Send], None]) -> None:
        self._send = send
        self._last_source = ""  # It is asked first, so a frozen peer delays only one result.
        self._numbers = itertools.count(1)
        self._open: dict[tuple[str, int], asyncio.Future[_Answer]] = {}  # By channel and number.

    @contextlib.asynccontextmanager
    async def source(self, run: Run, commit: Commit, asker: str) -> AsyncIterator[Stream | None]:
        """A stream on which the result's bytes come, or `None` if no peer has them any more.

        Raises `OSError` if a peer that may have them is silent or may yet return, so that the
        `asker` tries again.
        """
        # The asker gives up after a whole `heartbeat_timeout` of silence.
        limit, silent = run.config.heartbeat_timeout / 2, False
        members = run.members.having(*Validity)  # The oldest are likeliest to have it.
        for member in sorted(members, key=lambda each: each.channel_id != self._last_source):
            if member.channel_id == asker or member.channel_id not in run.members.by_channel:
                continue
            answer = await self._ask(member.channel_id, commit, limit)
            silent |= not answer
            if answer and answer.nbytes == commit.nbytes:
                self._last_source = member.channel_id
                try:
                    yield answer.stream
                    _finish(answer, True)
                finally:
                    _finish(answer, False)
                return
            if answer:
                _finish(answer, not answer.nbytes)
        if not silent and (run.grace.names or run.grace.members_unknown):
            silent = True
            await asyncio.sleep(limit)
        if silent:
            raise ConnectionAbortedError(f"no answer about the result of step {commit.step}")
        yield None

    async def take(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `KEPT`."""
        asked = self._open.pop((channel_id, header.first), None)
        if not asked or asked.done():
            raise RequestRefusedError
        read: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        asked.set_result(_Answer(stream, header.second, read))
        if not await read:
            raise RequestRefusedError
        await stream.write(StreamHeader(HeaderKind.DONE).pack())

    async def _ask(self, channel_id: str, commit: Commit, limit: float) -> _Answer | None:
        number = next(self._numbers)
        asked = self._open[channel_id, number] = asyncio.get_running_loop().create_future()
        try:
            self._send(Send(channel_id, Recall(number, commit.step, commit.checksum)))
            await asyncio.wait([asked], timeout=limit)
        finally:
            self._open.pop((channel_id, number), None)
        return asked.result() if asked.done() else None


def _finish(answer: _Answer, whole: bool) -> None:
    if not answer.read.done():
        answer.read.set_result(whole)
