"""Under DiLoCo a site is like one process that trains on all its ranks' batches."""

import pytest
import torch

from tests.pytorch.support import batch
from tests.sites.training import assert_all_like, close, sgd, together, train, weights, wide

SETTINGS = {
    "whole": {"local_steps": 3},
    "clipped": {"local_steps": 3, "max_grad_norm": 0.2, "outer_momentum": 0.5},
    "streaming": {"local_steps": 6, "fragments": 3, "overlap": 1},
}


def _finish(me, steps, ranks=None):
    train(me, steps, ranks)
    return close(me), me.optimizer.outer_settings


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "forms", [["plain 1", "ddp 2", "fsdp 3"], ["hybrid 4", "columns 2"]], ids=", ".join
)
def test_sites_end_where_single_processes_do(run, forms, settings):
    options = {"model": wide, "inner": sgd, **SETTINGS[settings]}
    hub, sites, sizes = run(forms, {"drift_steps": 2}, **options)
    trained = together(sites, _finish, 18)
    _, singles, _ = run(["plain 1"] * len(forms), **options)
    for single, size in zip(singles, sizes.values(), strict=True):
        single.begin(_finish, 18, ranks=size)
    expected, outer = singles[0].values()[0]
    assert_all_like(expected, [each for each, _ in trained], tolerance=1e-4)
    assert len({each for _, each in trained}) == 1
    assert trained[0][1] == pytest.approx(outer, abs=1e-3)
    assert outer != (1, 0)
    assert not [event for event in hub.get("/events") if "drift" in str(event)]


def _evaluate_shared(me):
    with torch.no_grad():
        own = me.model(batch(0))
        with me.optimizer.shared_weights():
            shared = me.model(batch(0))
        return shared, torch.equal(own, me.model(batch(0))) and not torch.equal(own, shared)


def test_a_forward_pass_sees_the_shared_weights_inside_and_the_sites_own_outside(run):
    _, sites, _ = run(["ddp 2", "fsdp 3"], **SETTINGS["streaming"])
    together(sites, train, 9)
    shared, restored = zip(*together(sites, _evaluate_shared), strict=True)
    assert_all_like(shared[0], shared)
    assert all(restored)


def _load_and_train(me, state, steps, ranks=None):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    set_model_state_dict(me.model, dict(state), options=StateDictOptions(full_state_dict=True))
    return train(me, steps, ranks)


def test_weights_that_are_loaded_between_rounds_are_where_the_next_begins(run):
    outcomes = []
    for form, ranks in ("fsdp 3", None), ("plain 1", 3):
        _, (site,), _ = run([form], local_steps=2, inner=sgd, outer_momentum=0.5)
        first = site(weights)[0]
        site(train, 4, ranks)
        outcomes.append(site(_load_and_train, first, 6, ranks))
    assert_all_like(outcomes[1][0], outcomes[0])
