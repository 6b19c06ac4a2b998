"""The event loop of Windows, on Linux.

Its transports are the standard library's own. Only the completion port under them is imitated.
"""

import collections
import os
import select
import socket
from asyncio.proactor_events import BaseProactorEventLoop


class ProactorLoop(BaseProactorEventLoop):
    """Like the real one, it has no `add_reader` and no `add_signal_handler`."""

    def __init__(self):
        super().__init__(_Port())
        self.call_soon(self._loop_self_reading)


class _Port:
    """An operation is begun now, and its future is done once it has wholly taken place."""

    def __init__(self):
        self._pending = []

    def set_loop(self, loop):
        self._loop = loop

    def recv(self, sock, nbytes):
        return self._begin(sock, select.POLLIN, lambda: sock.recv(nbytes))

    def recv_into(self, sock, buffer):
        return self._begin(sock, select.POLLIN, lambda: sock.recv_into(buffer))

    def send(self, sock, data):
        rest = memoryview(data)

        def send_more():
            nonlocal rest
            while rest:
                rest = rest[sock.send(rest) :]
            return len(data)

        return self._begin(sock, select.POLLOUT, send_more)

    def accept(self, listener):
        def accept():
            sock, address = listener.accept()
            sock.setblocking(False)
            return sock, address

        return self._begin(listener, select.POLLIN, accept)

    def connect(self, sock, address):
        def finish():
            if number := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
            return sock

        sock.connect_ex(address)
        return self._begin(sock, select.POLLOUT, finish)

    def select(self, timeout):
        self._pending = [each for each in self._pending if not each[0].done()]
        wanted, poll = collections.defaultdict(int), select.poll()
        for _, sock, event, _ in self._pending:
            wanted[sock.fileno()] |= event
        closed = wanted.pop(-1, 0)
        for number, events in wanted.items():
            poll.register(number, events)
        ready = dict(poll.poll(0 if closed else timeout and timeout * 1000)) | {-1: closed}
        for future, sock, event, operation in self._pending:
            if ready.get(sock.fileno(), 0) & (event | select.POLLERR | select.POLLHUP):
                try:
                    future.set_result(operation())
                except BlockingIOError:
                    pass
                except OSError as error:
                    future.set_exception(error)
        return []

    def close(self):
        self._pending.clear()

    def _begin(self, sock, event, operation):
        future = self._loop.create_future()
        self._pending.append((future, sock, event, operation))
        return future
