"""The search for the best way to another node, in which no dial that hangs holds up the rest."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from gradnet.protocol.fields import Finding, Route, Way
from gradnet.transport.dialling import abandon, has_succeeded, until_one_succeeds
from gradnet.transport.failures import cause_of
from gradnet.transport.stream import STREAM_ERRORS, Stream

_PATIENCE_SECONDS = 0.1
_LOCAL_PATIENCE_SECONDS = 0.5


class WaySearch:
    """Tries a route's ways in order: each once those before it have failed, or are slow.

    The relayed way needs no trial, as both nodes reach the coordinator. Call `close` at the end.
    """

    def __init__(
        self,
        route: Route,
        dial: Callable[[Way], Coroutine[Any, Any, Stream]],
        drop: Callable[[Stream], object],
    ) -> None:
        self.stream: Stream | None = None
        """The stream of the last finding, if it has one. The caller takes it over."""
        self._route = route
        self._dial, self._drop = dial, drop
        self._dials: dict[Way, asyncio.Task[Stream]] = {}

    async def first(self) -> Finding:
        """The way that works soonest. If the finding is not final, `final` may find a better."""
        patience = _LOCAL_PATIENCE_SECONDS if self._route.local else _PATIENCE_SECONDS
        for way in self._route.ways:
            if way == "relayed" or self._reached():
                return self._finding()
            self._dials[way] = asyncio.create_task(self._dial(way))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await until_one_succeeds(self._dials.values())
        return await self.final()

    async def final(self) -> Finding:
        await until_one_succeeds(self._dials.values())
        return self._finding()

    def close(self) -> None:
        for dial in self._dials.values():
            abandon(dial, lambda stream: stream is self.stream or self._drop(stream))

    def _reached(self) -> Way | None:
        return next((way for way, dial in self._dials.items() if has_succeeded(dial)), None)

    def _finding(self) -> Finding:
        node, obstacle = self._route.node, self._obstacle()
        if way := self._reached():  # A reversed stream is as good as a direct one.
            self.stream = self._dials[way].result()
            return Finding(node, None, self.stream.round_trip, way=way, obstacle=obstacle)
        if "relayed" in self._route.ways:
            final = all(dial.done() for dial in self._dials.values())
            return Finding(node, way="relayed", obstacle=obstacle, final=final)
        return Finding(node, obstacle or "there is no way to dial it")

    def _obstacle(self) -> str | None:
        """What the first dial has met."""
        if not (dial := next(iter(self._dials.values()), None)):
            return None
        try:
            if dial.done():
                dial.result()
        except STREAM_ERRORS as error:
            return cause_of(error)
        return None if dial.done() else "its port doesn't answer"
