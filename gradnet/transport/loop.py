"""The event loop that gradnet makes for itself, and helpers for tasks and threads."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # It doesn't exist for Windows.
        plain = asyncio.new_event_loop()
        plain.set_exception_handler(_unless_already_reset)
        return plain
    loop = uvloop.new_event_loop()
    loop.getaddrinfo = resolve  # type: ignore[method-assign]
    return loop


def _unless_already_reset(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Windows' loop shuts down each socket that it closes, and logs an error if the other end has
    reset the connection. Streams always end with a reset, so leave that error out."""
    closing = "_ProactorBasePipeTransport._call_connection_lost" in context["message"]
    if not (closing and isinstance(context.get("exception"), OSError)):
        loop.default_exception_handler(context)


async def resolve(host: Any, port: Any, *, flags: int = 0, **hints: int) -> Any:
    """`getaddrinfo` without libuv's thread pool. Once that pool has started, a forked child crashes
    at its exit, when it joins threads that it doesn't have."""
    look_up = partial(socket.getaddrinfo, host, port, **hints)
    with contextlib.suppress(socket.gaierror):
        return look_up(flags=flags | socket.AI_NUMERICHOST)
    pool = ThreadPoolExecutor(1)  # Closing the loop would wait for its default executor.
    try:
        return await asyncio.wrap_future(pool.submit(look_up, flags=flags))
    except RuntimeError:  # No thread can start at the program's exit, when a handover still dials.
        return look_up(flags=flags)
    finally:
        pool.shutdown(wait=False)


def run(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


async def cancel(*tasks: "asyncio.Task[Any] | None") -> None:
    """Cancel the tasks and wait until they have ended."""
    if running := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(running)


async def together(*work: Coroutine[Any, Any, None]) -> None:
    """Run all at once. The first error cancels the rest, and is raised once they have ended."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)
        tasks.clear()  # An error refers to this frame: the cycle would keep the tasks' buffers.


async def staggered(start: Callable[[], Coroutine[Any, Any, T]], every: float | None) -> T:
    """Call `start` at intervals of `every` seconds, until any call returns or the first raises.

    Errors of later calls are ignored: they may have been refused because the first is under way.
    """
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    tries: list[asyncio.Task[None]] = []

    async def one_try(first: bool) -> None:
        try:
            outcome.set_result(await start())
        except Exception as error:
            if not first or outcome.done():
                return
            outcome.set_exception(error)
        for task in tries:  # At once, or a second try might return a connection that leaks.
            task.cancel()

    try:
        while not outcome.done():
            tries.append(asyncio.create_task(one_try(first=not tries)))
            await asyncio.wait([outcome], timeout=every)
        return outcome.result()
    finally:
        outcome.cancel()
        await cancel(*tries)


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` off the loop. If cancelled, wait for it even so: it uses the caller's objects."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # Mark any error as retrieved. The cancellation is raised instead.
        raise
