"""A site fails as a whole, the others go on, and torchrun brings it back."""

import re
import signal
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch

from gradnet import DisconnectedError
from gradnet.torch import LeaseSampler
from tests.pytorch.support import ROOT
from tests.sites.ranks import Torchrun
from tests.sites.training import (
    assert_all_like,
    contributors,
    one_process,
    step,
    together,
    train,
    train_until_in,
    wide,
    wrap,
)
from tests.support.processes import Process
from tests.support.waiting import until

FORMS = ["fsdp 1", "ddp 2", "fsdp 3"]


def _train_or_end(me, steps):
    """As a script does, which an error ends."""
    with me.optimizer:
        train(me, steps)


@pytest.mark.parametrize("rank", [0, 1], ids=["the leading rank", "another rank"])
@pytest.mark.parametrize("victim", [1, 2], ids=FORMS[1:])
def test_a_site_with_a_killed_rank_is_lost_whole_and_comes_back(run, site, victim, rank):
    hub, sites, sizes = run(FORMS, model=wide)
    together(sites, train, 3)
    lost, name = sites.pop(victim), list(sizes)[victim]
    lost.signal(rank, signal.SIGKILL)
    until(lambda: not lost.is_alive(rank))
    lost.begin(_train_or_end, 6)
    together(sites, train, 6)
    errors = [lost.outcome(each) for each in range(lost.size) if each != rank]
    assert all(isinstance(error, DisconnectedError) for error in errors)
    assert all("this site is lost" in str(error) for error in errors)
    assert name not in contributors(hub, 6)[-1]

    lost.stop()
    sites.append(site(hub, name, FORMS[victim], seed=1, model=wide))
    steps, trained = train_until_in(hub, name, sites)
    assert_all_like(one_process(hub, sizes, steps, wide), trained, 1e-4)


@pytest.mark.parametrize(
    ("rank", "settings"),
    [(0, {"heartbeat_timeout": 1}), (2, {"timeout": 1})],
    ids=["silence", "hang"],
)
def test_the_others_go_on_without_a_site_with_a_frozen_rank_and_its_ranks_end(
    run, site, rank, settings
):
    hub, (other,), _ = run(["plain 1"], {"start_peers": 2, **settings})
    frozen = site(hub, "frozen", "fsdp 3", timeout=4)
    together([other, frozen], train, 2)
    frozen.signal(rank, signal.SIGSTOP)
    frozen.begin(_train_or_end, 9)
    other(train, 9)
    assert contributors(hub, 9)[2:] == [["a"]] * 7
    assert all(isinstance(frozen.outcome(r), DisconnectedError) for r in range(3) if r != rank)


def test_a_site_may_wait_for_the_run_longer_than_its_process_groups_timeout(coordinator, site):
    hub = coordinator(start_peers=2)
    early = site(hub, "early", "ddp 2", timeout=3).begin(step)
    until(lambda: hub.stats()["run_seconds"] > 6)
    site(hub, "late", "plain 1")(step)
    assert early.values() == [None, None]


def test_an_error_of_the_peer_is_raised_on_every_rank(run, site):
    hub, (first,), _ = run(["fsdp 3"])
    first(train, 2)
    site(hub, "a", "plain 1")  # It takes the name.
    errors = first.begin(train, 9).outcomes()
    assert [type(error) for error in errors] == [DisconnectedError] * 3
    assert len(set(map(str, errors))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "rank"), [([], 0), (["--fsdp"], 1)], ids=["DDP", "FSDP2"])
def test_torchrun_restarts_the_example_and_it_ends_with_the_others(
    coordinator, stopped_later, flags, rank
):
    hub = coordinator(start_peers=2)
    example = [ROOT / "examples/pytorch/site_training.py", "--steps", "100000"]
    variables = {"GRADNET_COORDINATOR": hub.url, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    words = [sys.executable, "-m", *torchrun.split(), "--max-restarts", "1", *example, *flags]
    box = stopped_later(Torchrun(words, variables | {"GRADNET_NAME": "box"}))
    stopped_later(Process([sys.executable, *example], variables | {"GRADNET_NAME": "single"}))
    until(lambda: hub.stats()["step"] > 5)
    box.rank(rank).kill()
    box.expect(re.compile(r"box \w+ run.*box joined run", re.DOTALL))
    step_then = hub.stats()["step"]

    def is_back():
        records = (each for each in hub.get("/steps") if each["step"] > step_then)
        return any(each["peers"].get("box", {}).get("weight") == 64 for each in records)

    until(is_back)
    assert {peer["name"]: peer["ranks"] for peer in hub.get("/peers")} == {"box": 2, "single": 1}


def _interrupted(me):
    """Rank 1 is interrupted in a meeting, and rank 0 before it."""
    if me.rank:
        wires = me.optimizer._site.channel.wires
        with mock.patch.object(wires, "receive", side_effect=KeyboardInterrupt):
            try:
                me.optimizer.add_weight(1)
            except KeyboardInterrupt as error:
                me.error = error  # A script may keep it.
    me.optimizer.close()


def test_ranks_that_were_interrupted_at_different_places_close_at_once(run):
    hub, (site,), _ = run(["fsdp 2"], timeout=600)
    site(train, 1)
    site(_interrupted)
    until(lambda: hub.get("/peers")[0]["state"] == "left")


def _wrap_anew(me, url):
    for _ in LeaseSampler(me.optimizer, 4, 2):
        step(me)
    me.optimizer.track(scheduler=torch.optim.lr_scheduler.StepLR(me.optimizer, 1))  # A cycle.
    with mock.patch("gradnet.torch.site.membership._EXIT_PATIENCE", timedelta(minutes=10)):
        wrap(me, url, "a", "fsdp")
        return train(me, 2)


def test_a_site_that_drops_its_wrapper_can_make_another(run):
    hub, (site,), sizes = run(["fsdp 2"], timeout=600)
    trained = site(_wrap_anew, hub.url)
    assert_all_like(one_process(hub, sizes, 2), trained)
