import sys

import pytest
import torch

from tests.pytorch.ddp import STEPS, shares
from tests.pytorch.support import ROOT, Learner, assert_close, assert_same, each, sgd
from tests.support.processes import Process


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    """`ddp(case)` gives the model that four processes trained."""
    folder = tmp_path_factory.mktemp("ddp")
    process = Process(
        [sys.executable, "-m", "tests.pytorch.ddp", folder],
        env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        cwd=ROOT,
    )
    try:
        assert process.wait() == 0, process.output
    finally:
        process.stop()

    def trained(case):
        learner = Learner()
        learner.model.load_state_dict(torch.load(folder / case, weights_only=True))
        return learner

    return trained


def four_peers(team, case):
    _, *peers = team("abcd", inner=sgd)
    each(peers, lambda p: [p.step(shares(case, step)[peers.index(p)]) for step in range(STEPS)])
    assert_same(*peers)
    return peers[0]


def test_four_peers_match_distributed_data_parallel(team, ddp):
    assert_close(four_peers(team, "equal"), ddp("equal"))


def test_with_unequal_batches_peers_match_one_process_and_ddp_does_not(team, ddp):
    whole = Learner(inner=sgd)
    for step in range(STEPS):
        whole.step(torch.cat(shares("unequal", step)))
    assert_close(four_peers(team, "unequal"), whole)
    assert (ddp("unequal").model[0].weight - whole.model[0].weight).abs().max() > 1e-2
