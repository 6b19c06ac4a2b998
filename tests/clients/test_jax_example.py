"""examples/jax/with_optax.py, as real processes."""

import re
import runpy
import shlex
import signal
import sys

import jax
import numpy as np
import optax
import pytest

from tests.clients.support import HANG, ROOT, common_report, finish, weights_of
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(HANG)

EXAMPLE = ROOT / "examples" / "jax" / "with_optax.py"

OBSERVED = """
import runpy, signal, sys
import jax, numpy, gradnet

script, saved, last_step = sys.argv[1:]
aggregate, connect, states = gradnet.Peer.aggregate, gradnet.connect, []

def observed_connect(state):
    states.append(state)
    return connect(state=state)

def observed_aggregate(peer, gradients, **options):
    if peer.step == int(last_step):
        signal.raise_signal(signal.SIGKILL)
    result = aggregate(peer, gradients, **options)
    if result.included:
        print("trained", result.step, *options["leases"][0].indices)
    return result

gradnet.Peer.aggregate, gradnet.connect = observed_aggregate, observed_connect
sys.argv = [script, "--epochs=2"]
runpy.run_path(script, run_name="__main__")
numpy.savez(saved, *jax.tree.leaves(states[0].state_dict()))
"""


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def batches_of(*processes):
    """The rows that went into each step, in order."""
    batches = {}
    for process in processes:
        for step, rows in re.findall(r"trained (\d+)(.*)", process.stdout):
            batches.setdefault(int(step), []).extend(map(int, rows.split()))
    return [batches[step] for step in sorted(batches) if batches[step]]


def trained_alone(example, batches):
    (images, labels), _ = example["load"]()
    state = example["TrainState"](jax.random.key(0))

    @jax.jit
    @jax.grad
    def gradient(network, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(network(images), labels).mean()

    for rows in batches:
        gradients = gradient(state.network, images[rows], labels[rows])
        state.network, state.opt_state = example["update"](
            state.network, state.opt_state, gradients
        )
    return jax.tree.leaves(state.state_dict())


def test_the_command_in_its_docstring_learns(command):
    line = re.search(r"gradnet (launch .*)", EXAMPLE.read_text())[1]
    words = [sys.executable if word == "python" else word for word in shlex.split(line)]
    assert common_report(command(*words, cwd=ROOT), peers=2).score >= 94


def test_through_a_kill_and_a_late_joiner_it_trains_as_one_process(
    coordinator, stopped_later, tmp_path
):
    hosted = coordinator(min_peers=2, heartbeat_timeout="1m", timeout="5m", drift_steps=5)

    def start(name, last_step=-1):
        words = [sys.executable, "-c", OBSERVED, EXAMPLE, tmp_path / name, last_step]
        settings = {"GRADNET_COORDINATOR": hosted.url, "GRADNET_NAME": name}
        return stopped_later(Process(words, env=settings))

    founder = start("founder")
    victim = finish(start("victim", last_step=5), -signal.SIGKILL)  # It dies holding a lease.
    joiner = start("joiner")  # The run waits for it, because of `min_peers`.
    report = common_report(founder, joiner, peers=2)

    records = [hosted.get(f"/steps/{n}") for n in range(1, report.step + 1)]
    assert max(weights_of("victim", records)) == 5 < min(weights_of("joiner", records))
    assert (hosted.stats()["state_transfers"], hosted.stats()["repairs"]) == (1, 0)

    example, batches = runpy.run_path(str(EXAMPLE)), batches_of(founder, victim, joiner)
    (_, labels), _ = example["load"]()
    for epoch in np.concatenate(batches).reshape(2, -1):
        assert sorted(epoch) == list(range(len(labels)))
    with np.load(tmp_path / "joiner.npz") as saved:
        for ours, alone in zip(saved.values(), trained_alone(example, batches), strict=True):
            np.testing.assert_allclose(ours, alone, rtol=0, atol=1e-4)
