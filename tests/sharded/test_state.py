"""A joiner fetches the state straight from its donor, and else through the coordinator."""

import pytest

from tests.resilience.learners import Learner, Model, assert_one_model, finish, train
from tests.support.group import STREAMED


@pytest.fixture
def joining(site):
    """Has a joiner catch up, after `spoil(front)` for the relay in front of each donor.

    Gives the requests for a state that the donors got, and those that the coordinator got.
    """

    async def run(spoil, token="secret", **settings):
        made = await site(token=token, **settings)
        learners, fronts = [], []
        for name in "ab":
            wired = await made.wired(made.peer, name, state=(model := Model(STREAMED)))
            learners.append(Learner(wired.node, model))
            fronts.append(wired.front)
        await train(learners, 2)
        for front in fronts:
            spoil(front)
        uplink, model = made.relay(made.hub.url), Model(STREAMED, value=7)
        learners.append(Learner(await made.peer("c", uplink.url, state=model), model))
        await finish([each.start() for each in learners])
        assert_one_model(learners)
        assert model.loads == 1
        direct = [head for front in fronts for head in front.requests]
        assert not any(token.encode() in head for head in direct)
        return [heads.count(b"TAKE_STATE") for heads in (direct, uplink.requests)]

    return run


async def test_the_state_comes_straight_from_a_donor_that_listens(joining):
    assert await joining(lambda front: None) == [1, 0]


async def test_the_coordinator_relays_it_if_the_donor_cannot_be_reached(joining):
    direct, relayed = await joining(lambda front: front.refused.append(b"TAKE_STATE"))
    assert direct
    assert relayed == 1


@pytest.mark.parametrize("fault", ["cut", "damage", "stall"])
async def test_the_coordinator_relays_it_after_a_spoilt_transfer(joining, fault):
    limit = 1.5 if fault == "stall" else 60
    requests = await joining(
        lambda front: getattr(front, fault)("state", STREAMED), heartbeat_timeout=limit
    )
    assert requests == [1, 1]
