"""Runs the functions of `scripts` in processes, which are forked so as to import only once."""

import atexit
import os
import pickle
import signal
import socket
import traceback

import pytest
import torch

from tests.support.forks import FORKS, preload
from tests.support.waiting import WAIT_SECONDS, until

_SCRIPTS = ("with_accelerate", "with_lightning", "with_trainer", "with_trainer_variants")
_IMPORTED_LATE = (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
)
preload(__name__, *_IMPORTED_LATE, *(f"tests.clients.scripts.{name}" for name in _SCRIPTS))


class Script:
    def __init__(self, path, environment, function, arguments, keywords):
        self._path = path
        self._process = FORKS.Process(
            target=_main, args=(path, environment, function, arguments, keywords)
        )
        self._process.start()

    @property
    def output(self):
        return self._path.with_suffix(".log").read_text()

    def status(self, seconds=2 * WAIT_SECONDS):
        self._process.join(seconds)
        return self._process.exitcode

    def result(self):
        assert self.status() == 0, self.output
        return pickle.loads(self._path.read_bytes())

    def was_killed(self):
        assert self.status() == -signal.SIGKILL, self.output

    def error(self):
        assert self.status() == 1, self.output
        return self.output

    def signal(self, number):
        os.kill(self._process.pid, number)

    def stop(self):
        self._process.kill()
        self._process.join()


class Site:
    """A script's ranks, with the variables that torchrun sets and the store that it hosts."""

    def __init__(self, size, path, environment, *call):
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self._store = torch.distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
        shared |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": 0}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "OMP_NUM_THREADS": 1}
        self.ranks = []
        for rank in range(size):
            own = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            self.ranks.append(
                Script(path.with_stem(f"{path.stem}-{rank}"), environment | own, *call)
            )

    @property
    def output(self):
        return "".join(f"--- rank {n}\n{rank.output}" for n, rank in enumerate(self.ranks))

    def results(self):
        assert all(rank.status() == 0 for rank in self.ranks), self.output
        return [rank.result() for rank in self.ranks]

    def result(self):
        """Rank 0's, with every rank's under "ranks" if it is a dict."""
        results = self.results()
        return results[0] | {"ranks": results} if isinstance(results[0], dict) else results[0]

    def was_killed(self):
        """Waits until any rank was. Then ends the others, as torchrun does."""
        try:
            until(lambda: any(rank.status(0) == -signal.SIGKILL for rank in self.ranks))
        except BaseException as error:
            error.add_note(self.output)
            raise
        self.stop()

    def error(self):
        """Every rank must fail."""
        assert all(rank.status() == 1 for rank in self.ranks), self.output
        return self.output

    def signal(self, number):
        for rank in self.ranks:
            rank.signal(number)

    def stop(self):
        for rank in self.ranks:
            rank.stop()
        self._store = None


class Runs:
    """Starts scripts alone, or as peers of a coordinator."""

    def __init__(self, folder, coordinator, stopped_later):
        self.hosted = None
        self._folder, self._coordinator, self._stopped_later = folder, coordinator, stopped_later
        self._count = 0

    def serve(self, peers=2, **settings):
        """The first step waits for so many `peers`."""
        self.hosted = self._coordinator(start_peers=peers, **{"heartbeat_timeout": "1m"} | settings)

    def start(self, name, function, *arguments, ranks=None, **keywords):
        """With `ranks`, the script runs as so many processes, as it would under torchrun."""
        environment = {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9"}
        environment |= {"WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(self._folder)}
        if name:
            environment |= {"GRADNET_COORDINATOR": self.hosted.url, "GRADNET_NAME": name}
        self._count += 1
        path = self._folder / f"script-{self._count}.pickle"
        script = path, environment, function, arguments, keywords
        return self._stopped_later(Site(ranks, *script) if ranks else Script(*script))

    def alone(self, *arguments, **keywords):
        return self.start(None, *arguments, **keywords).result()

    def together(self, *arguments, a={}, b={}, **keywords):  # noqa: B006
        """The results of two peers of a new run. `a` and `b` are each one's own keywords."""
        self.serve()
        own = {"a": a, "b": b}
        scripts = [self.start(name, *arguments, **keywords | own[name]) for name in own]
        return [script.result() for script in scripts]

    def with_a_rejoin(self, *arguments, dies_at, a={}, b={}, **keywords):  # noqa: B006
        """`b` is the leader, and is killed. The run waits until it has come back."""
        self.serve(min_peers=2)
        victim = self.start("b", *arguments, **keywords | b, dies_at=dies_at)
        until_joined(self.hosted, "b")
        survivor = self.start("a", *arguments, **keywords | a)
        victim.was_killed()
        again = self.start("b", *arguments, **keywords | b)
        return survivor.result(), again.result()

    def weights(self):
        """Of each step."""
        steps = range(1, self.hosted.stats()["step"] + 1)
        return [self.hosted.get(f"/steps/{step}")["weight"] for step in steps]


def until_joined(hosted, name):
    until(lambda: any(peer["name"] == name for peer in hosted.get("/peers")))


def assert_one_model(*results, like=None, tolerance=2e-5):
    """All have the same weights to the bit, which are those of the result `like`."""
    for result in results[1:]:
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
    if like:
        torch.testing.assert_close(results[0]["weights"], like["weights"], rtol=0, atol=tolerance)


def close_to(entries):
    return [pytest.approx(entry, rel=1e-4, abs=1e-6) for entry in entries]


def _main(path, environment, function, arguments, keywords):
    with open(path.with_suffix(".log"), "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ.update(environment)
    os.chdir(path.parent)
    torch.set_num_threads(1)
    try:
        path.write_bytes(pickle.dumps(function(*arguments, **keywords)))
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None
    atexit._run_exitfuncs()
