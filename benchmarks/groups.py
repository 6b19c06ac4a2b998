"""Groups of worker processes, and a coordinator for those that use gradnet."""

import contextlib
import functools
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from http.client import HTTPConnection
from statistics import median
from typing import Any, NamedTuple

from benchmarks.forks import ForkServer
from benchmarks.network import Host
from benchmarks.worker import Work
from gradnet.transport.user_folder import HOME_VARIABLE, local_token

_DEFAULTS = {
    **{
        name: value
        for name, value in os.environ.items()
        if name == HOME_VARIABLE or not name.startswith("GRADNET_")
    },
    "no_proxy": "*",
    "OMP_NUM_THREADS": "1",
}
"""The environment of a `Process`. It holds none of gradnet's settings."""
ENVIRONMENT = {**_DEFAULTS, "GRADNET_TOKEN": secrets.token_hex(16), "GRADNET_INSECURE": "true"}
"""For the chaos runs, whose peers reach the coordinator through relays."""
_GRADNET_IMPORTS = ("benchmarks.worker", "gradnet.peer.blocking")
_GLOO_IMPORTS = ("benchmarks.worker", "torch.distributed")


def in_clear_text(hosts: Sequence[Host]) -> list[Host]:
    """The hosts with `insecure`. A token replaces the invitation's, or no peer would listen."""
    token = secrets.token_hex(16)
    return [host.with_settings(insecure=True, token=token) for host in hosts]


class Process:
    """A Python module that runs on `host` until the `with` block ends."""

    def __init__(self, host: Host, *words: object) -> None:
        self.host, self._words = host, [str(word) for word in words]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        (stdin, orders), (answers, stdout) = os.pipe(), os.pipe()
        self._orders, self._answers = open(orders, "w"), open(answers)  # noqa: SIM115
        variables = {**dict(host.variables), "GLOO_SOCKET_IFNAME": host.interface}
        try:
            self.pid = self._start(variables, [stdin, stdout, self._log.fileno()])
        finally:
            os.close(stdin)
            os.close(stdout)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._log, self._answers, contextlib.suppress(BrokenPipeError), self._orders:
            self._kill()

    def tell(self, value: object) -> None:
        print(json.dumps(value), file=self._orders, flush=True)

    def line(self) -> str:
        if line := self._answers.readline():
            return line
        raise RuntimeError(f"{self._words[0]} on {self.host.address} has ended:\n{self.log()}")

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def answer(self) -> Any:
        return json.loads(self.line())

    def _start(self, variables: dict[str, str], streams: Sequence[int]) -> int:
        self.popen = subprocess.Popen(
            [*self.host.prefix, sys.executable, "-m", *self._words],
            env=_DEFAULTS | variables,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
        )
        return self.popen.pid

    def _kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class ForkedProcess(Process):
    """A module's `main()`, forked from a server that has made the `imports`. It has no `popen`."""

    def __init__(self, imports: tuple[str, ...], host: Host, *words: object) -> None:
        self._server = _fork_server(imports)
        super().__init__(host, *words)

    def _start(self, variables: dict[str, str], streams: Sequence[int]) -> int:
        return self._server.start(self._words, self.host.namespace, variables, streams)

    def _kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        self._answers.read()  # The pipe closes when the process ends.


@functools.cache
def _fork_server(imports: tuple[str, ...]) -> ForkServer:
    return ForkServer(imports, _DEFAULTS)


class Coordinator(NamedTuple):
    process: Process
    url: str
    """What a peer needs to join: the invitation, or the URL if the coordinator printed none."""

    def ask(self, *routes: str) -> Any:
        """The answers to monitoring routes, asked for on the coordinator's own host."""
        words = "benchmarks.ask", self.url, *routes
        with ForkedProcess(_GRADNET_IMPORTS, self.process.host, *words) as asker:
            return asker.answer()

    def get(self, path: str) -> Any:
        """One answer of a coordinator on loopback, without the time to start a process."""
        assert not self.process.host.prefix, "a namespace can't be reached from outside"
        headers = {"Authorization": f"Bearer {local_token()}"}
        with contextlib.closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET", path, headers=headers)
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            return json.load(reply)


@contextlib.contextmanager
def coordinator(host: Host, *flags: str, port: int = 0) -> Iterator[Coordinator]:
    listen = f"--listen={host.address}:{port}"
    with Process(host, "gradnet", "coordinator", listen, *flags) as process:
        url = process.line().split()[-1]
        try:
            yield Coordinator(process, process.line().split()[-1] if "https:" in url else url)
        except Exception as error:  # Only the coordinator can say why it left a peer out.
            error.add_note(f"The end of the coordinator's log:\n{process.log()[-4000:]}")
            raise


class Group(NamedTuple):
    workers: list[Process]

    def ask(self, order: object) -> list[Any]:
        """Send every worker the same line of JSON, and return their answers."""
        for worker in self.workers:
            worker.tell(order)
        return [worker.answer() for worker in self.workers]

    def run(self, steps: int) -> list[list[Any]]:
        """For each worker, an answer for each step. That of `worker.py` is when the step ended."""
        return self.ask(steps)

    def check(self) -> None:
        """Have the workers of `worker.py` check their last result, as they do before any steps."""
        self.run(0)

    def warm_up(self, seconds: float) -> float:
        """Take steps until `seconds` after the first, and at least four. Gives the first's time.

        Time lets dials that hang give up. Links are measured only between steps.
        """
        began = time.monotonic()
        first_end = float(max(ends[0] for ends in self.run(1)))
        self.run(3)
        while time.monotonic() < first_end + seconds:
            self.run(1)
        return first_end - began

    def step_seconds(self, steps: int) -> float:
        """The mean time of a step, until every worker has the result."""
        ends = self.run(steps + 1)  # The first step synchronises the workers.
        return float(max(times[-1] for times in ends) - max(times[0] for times in ends)) / steps


class Turns(NamedTuple):
    first: float
    second: float
    """The median over rounds of each group's time for a step."""
    ratios: list[float]
    """The second's time over the first's, in each round."""

    @classmethod
    def of(cls, times: Sequence[tuple[float, float]]) -> "Turns":
        firsts, seconds = zip(*times, strict=True)
        return cls(median(firsts), median(seconds), [b / a for a, b in times])

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    @property
    def spread(self) -> str:
        return f"({min(self.ratios):.2f} to {max(self.ratios):.2f} over {len(self.ratios)} rounds)"


def take_turns(
    first: Group, second: Group, steps: int, rounds: int, second_steps: int | None = None
) -> Turns:
    """Time two groups by turns, so that a machine's drift touches both alike."""
    counts = steps, second_steps or steps
    return Turns.of(
        [(first.step_seconds(counts[0]), second.step_seconds(counts[1])) for _ in range(rounds)]
    )


@contextlib.contextmanager
def started(
    hosts: Sequence[Host], words: Callable[[int], Sequence[object]], imports: tuple[str, ...] = ()
) -> Iterator[Group]:
    """Run the module and arguments `words(rank)` on each host. Each prints a line once ready.

    With `imports`, the processes are forked from a server that has made those.
    """
    start = functools.partial(ForkedProcess, imports) if imports else Process
    with contextlib.ExitStack() as stack:
        group = [stack.enter_context(start(host, *words(n))) for n, host in enumerate(hosts)]
        for process in group:
            process.line()
        yield Group(group)


def workers(
    module: str,
    system: str,
    rendezvous: str,
    hosts: Sequence[Host],
    work: Work,
    imports: tuple[str, ...] = (),
) -> AbstractContextManager[Group]:
    def words(rank: int) -> list[str]:
        return [module, json.dumps([system, rendezvous, rank, len(hosts), work])]

    return started(hosts, words, imports)


@contextlib.contextmanager
def gradnet_group(url: str, hosts: Sequence[Host], work: Work) -> Iterator[Group]:
    with workers("benchmarks.worker", "gradnet", url, hosts, work, _GRADNET_IMPORTS) as group:
        yield group
        group.check()


def dedicated_reducers(url: str, hosts: Sequence[Host]) -> AbstractContextManager[Group]:
    return started(hosts, lambda _: ["gradnet", "reducer", url])


@contextlib.contextmanager
def gloo_store() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield f"file://{folder}/store"


@contextlib.contextmanager
def gloo_group(hosts: Sequence[Host], work: Work) -> Iterator[Group]:
    with (
        gloo_store() as store,
        workers("benchmarks.worker", "gloo", store, hosts, work, _GLOO_IMPORTS) as group,
    ):
        yield group
        group.check()
