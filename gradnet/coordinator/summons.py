"""Has a node open a stream to the coordinator, which never dials, and lends the stream out."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from gradnet.protocol.actions import Send
from gradnet.protocol.messages import Call, Recall
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.serving import RequestRefusedError
from gradnet.transport.stream import Stream

_ANSWERS = {Call: HeaderKind.CALLED, Recall: HeaderKind.KEPT}


@dataclass
class Answer:
    stream: Stream
    header: StreamHeader
    finished: bool = False
    """Set it once the whole request is read. Otherwise the stream is closed afterwards."""
    returned: asyncio.Event = field(default_factory=asyncio.Event)


class Summons:
    def __init__(self, send: Callable[[Send], None]) -> None:
        self._send = send
        self._numbers = itertools.count(1)
        self._open: dict[tuple[str, int, int], asyncio.Future[Answer]] = {}

    @contextlib.asynccontextmanager
    async def ask(
        self, channel_id: str, message_for: Callable[[int], Call | Recall], timeout: float
    ) -> AsyncIterator[Answer | None]:
        """Send the message with a new number. Gives the request that answers it in time, if any."""
        message = message_for(next(self._numbers))
        key = channel_id, _ANSWERS[type(message)], message.number
        asked = self._open[key] = asyncio.get_running_loop().create_future()
        try:
            self._send(Send(channel_id, message))
            await asyncio.wait([asked], timeout=timeout)
            self._open.pop(key, None)
            yield asked.result() if asked.done() else None
        finally:
            self._open.pop(key, None)
            if asked.done():
                asked.result().returned.set()

    async def take(self, stream: Stream, header: StreamHeader, channel_id: str) -> None:
        """Answer a `CALLED` or a `KEPT`. The task that has asked for it moves the bytes."""
        if not (asked := self._open.pop((channel_id, header.kind, header.first), None)):
            raise RequestRefusedError
        asked.set_result(answer := Answer(stream, header))
        await answer.returned.wait()
        if not answer.finished:
            raise RequestRefusedError
        await stream.write(StreamHeader(HeaderKind.DONE).pack())
