"""Hosts for a benchmark's processes: all on loopback, or each in a namespace with a shaped link."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Host(NamedTuple):
    address: str
    interface: str
    prefix: tuple[str, ...]
    """What to put before a command to run it there."""
    variables: tuple[tuple[str, str], ...] = ()
    """Added to the environment of its processes."""

    @property
    def namespace(self) -> str | None:
        return self.prefix[-1] if self.prefix else None

    def with_settings(self, **settings: object) -> "Host":
        """The same host, whose gradnet processes have these settings. False ones are left out."""
        added = ((f"GRADNET_{key.upper()}", str(value)) for key, value in settings.items() if value)
        return self._replace(variables=(*self.variables, *added))


class Firewall(NamedTuple):
    """Which packets the switch drops, without telling the sender. Hosts are numbered from 0."""

    dial_out_only: tuple[int, ...] = ()
    """No connection can be opened to these, as behind a home router."""
    blocked_pairs: tuple[tuple[int, int], ...] = ()
    """No packet passes between the two, either way."""

    def separates(self, source: int, target: int) -> bool:
        return any({source, target} == set(pair) for pair in self.blocked_pairs)

    def lets_dial(self, source: int, target: int) -> bool:
        return target not in self.dial_out_only and not self.separates(source, target)


LOOPBACK = Host("127.0.0.1", "lo", ())
_ROUTER = "10.77.1.1"
_DELAYED = 7
_OPENS_CONNECTION = "match ip protocol 6 0xff match u8 0x02 0x12 at 33"  # TCP's SYN without ACK.


class NoNamespacesError(Exception):
    """This machine, or this user, can't make shaped links."""

    def __str__(self) -> str:
        return f"not run, as shaped links need network namespaces: {self.args[0]}"


@contextlib.contextmanager
def shaped_hosts(
    megabits: Sequence[int], round_trip: float = 0, firewall: Firewall | None = None
) -> Iterator[list[Host]]:
    """A host for each rate, limited to it both ways, on a switch that has no route out.

    Any two of them are `round_trip` seconds apart.
    """
    switch = f"gradnet{os.getpid()}"
    with contextlib.ExitStack() as stack:

        def namespace(name: str) -> None:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")

        namespace(switch)
        if round_trip:
            stack.enter_context(_delay_line(switch, round_trip / 2))
        else:
            _run(f"ip -n {switch} link add name br0 up type bridge")
        hosts = []
        for number, rate in enumerate(megabits, 1):
            name, port, address = f"{switch}-{number}", f"p{number}", f"10.77.0.{number}"
            namespace(name)
            _run(f"ip -n {switch} link add name {port} type veth peer name eth0 netns {name}")
            _run(f"ip -n {switch} link set {port} up")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
            if round_trip:
                # tbf would cut a run longer than its burst into segments, and swamp the line.
                _run(f"ip -n {name} link set eth0 gso_max_size 24000")
                _run(f"ip -n {name} addr add {address} peer {_ROUTER} dev eth0")
                _run(f"ip -n {name} route add 10.77.0.0/24 via {_ROUTER}")
                _run(f"ip -n {switch} addr add {_ROUTER} peer {address} dev {port}")
                _run(f"ip -n {switch} rule add iif {port} table {_DELAYED}")
            else:
                _run(f"ip -n {name} addr add {address}/24 dev eth0")
                _run(f"ip -n {switch} link set {port} master br0")
            _use_cubic(name, f"10.77.0.0/24 {f'via {_ROUTER}' if round_trip else 'dev eth0'}")
            burst = "32kb" if rate <= 100 else "256kb"
            for where, device in ((name, "eth0"), (switch, port)):
                shape = f"tbf rate {rate}mbit burst {burst} latency 20ms"
                _run(f"tc -n {where} qdisc replace dev {device} root {shape}")
            hosts.append(Host(address, "eth0", ("ip", "netns", "exec", name)))
        if firewall:
            _drop_packets(switch, hosts, firewall)
        yield hosts


@contextlib.contextmanager
def loopback_host() -> Iterator[Host]:
    """A host with a loopback interface of its own, if this user can make namespaces."""
    name = f"gradnet{os.getpid()}"
    try:
        _run(f"ip netns add {name}")
    except NoNamespacesError:
        yield LOOPBACK
        return
    try:
        _run(f"ip -n {name} link set lo up")
        _use_cubic(name, "local 127.0.0.1 dev lo table local")
        yield LOOPBACK._replace(prefix=("ip", "netns", "exec", name))
    finally:
        _run(f"ip netns delete {name}")


def _drop_packets(switch: str, hosts: Sequence[Host], firewall: Firewall) -> None:
    """The switch diverts them to a link that leads nowhere, as some kernels lack tc's `drop`."""
    _run(f"ip -n {switch} link add name sink type veth peer name nowhere")
    for device in ("sink", "nowhere"):
        _run(f"ip -n {switch} link set {device} up")
    for source in range(len(hosts)):
        _run(f"tc -n {switch} qdisc add dev p{source + 1} ingress")
    for source, target in itertools.permutations(range(len(hosts)), 2):
        if not firewall.lets_dial(source, target):
            kind = "" if firewall.separates(source, target) else _OPENS_CONNECTION
            _run(
                f"tc -n {switch} filter add dev p{source + 1} parent ffff: protocol ip u32 "
                f"match ip dst {hosts[target].address} {kind} "
                "action mirred egress redirect dev sink"
            )


def _use_cubic(namespace: str, route: str) -> None:
    """Give both systems Linux's default. gradnet turns BBR off on short paths, and Gloo doesn't."""
    _run(f"ip -n {namespace} route replace {route} congctl cubic")


@contextlib.contextmanager
def _delay_line(switch: str, seconds: float) -> Iterator[None]:
    """Make `switch` a router, whose table `_DELAYED` holds each packet up for `seconds`."""
    inside = f"ip netns exec {switch}"
    unfiltered = "net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0"
    _run(f"{inside} sysctl net.ipv4.ip_forward=1 {unfiltered}")
    _run(f"ip -n {switch} tuntap add name line mode tun")
    _run(f"ip -n {switch} link set line up txqueuelen 10000")
    _run(f"ip -n {switch} route add default dev line table {_DELAYED}")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name("delay.c"), folder)
        _run(f"cc -O2 -o {folder}/delay {folder}/delay.c")
        # A wire doesn't wait for a core, so the delay line has priority over the timed processes.
        command = f"{inside} nice -n -20 {folder}/delay line {seconds * 1e6:.0f}".split()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
            if not (line.stdout and line.stdout.readline()):
                raise NoNamespacesError("the delay line can't use a TUN device")
            yield


def _run(command: str) -> None:
    words = command.split()
    try:
        subprocess.run(words, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise NoNamespacesError(f"`{words[0]}` is not installed") from None
    except subprocess.CalledProcessError as error:
        raise NoNamespacesError(f"`{command}` failed: {error.stderr.strip()}") from None
