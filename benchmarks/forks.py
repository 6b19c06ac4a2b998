"""A fork server, which imports a worker's modules once and then starts each worker as a copy.

Importing PyTorch in every worker would take longer than most rows do. The server of
`multiprocessing` won't do: a program has only one, and the chaos runs fill it with other modules.
"""

import atexit
import ctypes
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

_CLONE_NEWNET = 0x40000000
_MAX_ORDER_BYTES = 2**16


class ForkServer:
    """Its workers stay zombies until it ends, so their ids are never given to other processes."""

    def __init__(self, modules: Sequence[str], environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            words = [sys.executable, "-m", __name__, *modules]
            self._popen = subprocess.Popen(
                words, env=environment, stdin=theirs.fileno(), stdout=subprocess.DEVNULL
            )
        atexit.register(self._stop)

    def start(
        self,
        words: Sequence[str],
        namespace: str | None,
        variables: Mapping[str, str],
        streams: Sequence[int],
    ) -> int:
        """Run `main()` of the module `words[0]`, with these standard streams. Gives the id."""
        order = json.dumps([words, namespace, variables]).encode()
        socket.send_fds(self._socket, [order], streams)
        if not (answer := self._socket.recv(_MAX_ORDER_BYTES)):
            raise RuntimeError(f"{self._popen.args!r} has ended")
        return int(answer)

    def _stop(self) -> None:
        self._socket.close()
        self._popen.wait()


def _enter(namespace: str) -> None:
    with open(f"/run/netns/{namespace}") as file:  # `os.setns` needs Python 3.12.
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"can't enter the namespace {namespace}")


def _serve() -> None:
    """Returns in each worker when its work is done."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The benchmark ends its processes itself.
    for module in sys.argv[1:]:
        importlib.import_module(module)
    orders = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(orders, _MAX_ORDER_BYTES, 3))[0]:
        order, streams, *_ = received
        pid = os.fork()
        for number, stream in enumerate(streams):
            if not pid:
                os.dup2(stream, number)
            os.close(stream)
        if not pid:
            orders.close()
            sys.argv, namespace, variables = json.loads(order)
            os.environ.update(variables)
            if namespace:
                _enter(namespace)
            importlib.import_module(sys.argv[0]).main()
            return
        orders.send(str(pid).encode())
    os._exit(0)  # Unloading PyTorch takes a second.


if __name__ == "__main__":
    _serve()
