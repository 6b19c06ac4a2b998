"""Hosts for a benchmark's processes: all on loopback, or each in a namespace with a shaped link."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Host(NamedTuple):
    address: str
    interface: str
    prefix: tuple[str, ...]
    """What to put before a command to run it there."""


LOOPBACK = Host("127.0.0.1", "lo", ())


class NoNamespacesError(Exception):
    """This machine, or this user, can't make shaped links."""


@contextlib.contextmanager
def shaped_hosts(megabits: Sequence[int]) -> Iterator[list[Host]]:
    """A host for each rate, limited to it both ways, on a bridge that has no route out."""
    switch = f"gradnet{os.getpid()}"
    with contextlib.ExitStack() as stack:

        def namespace(name: str) -> None:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")

        namespace(switch)
        _run(f"ip -n {switch} link add name br0 up type bridge")
        hosts = []
        for number, rate in enumerate(megabits, 1):
            name, port, address = f"{switch}-{number}", f"p{number}", f"10.77.0.{number}"
            namespace(name)
            _run(f"ip -n {switch} link add name {port} type veth peer name eth0 netns {name}")
            _run(f"ip -n {switch} link set {port} master br0 up")
            _run(f"ip -n {name} addr add {address}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
            burst = "32kb" if rate <= 100 else "256kb"
            for where, device in ((name, "eth0"), (switch, port)):
                shape = f"tbf rate {rate}mbit burst {burst} latency 20ms"
                _run(f"tc -n {where} qdisc replace dev {device} root {shape}")
            hosts.append(Host(address, "eth0", ("ip", "netns", "exec", name)))
        yield hosts


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise NoNamespacesError("iproute2 is not installed") from None
    except subprocess.CalledProcessError as error:
        raise NoNamespacesError(f"`{command}` failed: {error.stderr.strip()}") from None
