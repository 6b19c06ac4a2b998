"""The ranks of a site as real processes on Gloo, which call the functions that they are sent."""

import contextlib
import faulthandler
import os
import pickle
import signal
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from torch import distributed

from tests.support.forks import FORKS, preload
from tests.support.processes import Process
from tests.support.waiting import WAIT_SECONDS, until

preload("tests.sites.training", "torch._dynamo", "pytest")


class Ranks:
    """`ranks(function, ...)` calls `function(me, ...)` on every rank, and returns their values.

    `me` is the rank's own namespace, with its `rank` and the site's `size`. In `me.wait()` it
    answers further calls, until `release`.
    """

    def __init__(self, size, timeout=WAIT_SECONDS, backend="gloo"):
        self.size, self._folder = size, tempfile.TemporaryDirectory()
        store = Path(self._folder.name, "store").as_uri()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = FORKS.Pipe()
            arguments = theirs, store, rank, size, timeout, backend, dict(os.environ)
            self._processes.append(FORKS.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __call__(self, function, *arguments, **keywords):
        return self.begin(function, *arguments, **keywords).values()

    def begin(self, function, *arguments, **keywords):
        for pipe in self._pipes:
            with contextlib.suppress(BrokenPipeError):  # A test has killed that rank.
                pipe.send_bytes(pickle.dumps((function, arguments, keywords)))
        return self

    def values(self):
        """Raises the first rank's error."""
        values = []
        for rank in range(self.size):
            values.append(self.outcome(rank))
            if isinstance(values[-1], BaseException):
                raise values[-1]
        return values

    def outcomes(self):
        """Each rank's value or error."""
        return [self.outcome(rank) for rank in range(self.size)]

    def outcome(self, rank):
        if not self._pipes[rank].poll(2 * WAIT_SECONDS):
            for process in self._processes:
                self.signal(self._processes.index(process), signal.SIGUSR1)
            self._pipes[rank].poll(1)
            raise TimeoutError(f"rank {rank} has not answered; the stacks are in stderr")
        return pickle.loads(self._pipes[rank].recv_bytes())

    def until(self, condition):
        """For ranks in `me.wait()`: wait until `condition(me)` holds on all."""
        until(lambda: all(self(condition)))
        return self

    def release(self):
        """Let `me.wait()` return."""
        return self.begin(None)

    def is_alive(self, rank):
        return self._processes[rank].is_alive()

    def signal(self, rank, number):
        if self.is_alive(rank):
            os.kill(self._processes[rank].pid, number)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


class Torchrun(Process):
    """A launcher. Its ranks have sessions of their own, so killing its group would leave them."""

    def rank(self, number):
        ranks = psutil.Process(self.pid).children()
        return next(each for each in ranks if each.environ().get("RANK") == str(number))

    def stop(self):
        running = self.popen.poll() is None
        ranks = psutil.Process(self.pid).children(recursive=True) if running else []
        super().stop()
        for each in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def _serve(pipe, store, rank, size, timeout, backend, variables):
    faulthandler.register(signal.SIGUSR1)
    os.environ.clear()
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    distributed.init_process_group(
        backend, store, timedelta(seconds=timeout), world_size=size, rank=rank
    )
    me = SimpleNamespace(rank=rank, size=size, wait=lambda: _answer(pipe, me))
    with contextlib.suppress(EOFError):
        _answer(pipe, me)
    os._exit(0)


def _answer(pipe, me):
    while (call := pickle.loads(pipe.recv_bytes()))[0]:
        function, arguments, keywords = call
        try:
            outcome = function(me, *arguments, **keywords)
        except Exception as error:
            error.add_note(f"on rank {me.rank}:\n{traceback.format_exc()}")
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))
