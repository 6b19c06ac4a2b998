"""Peers that don't belong in the run, and the check that only those are refused."""

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Position
from gradnet.protocol.jobs import derived_job
from gradnet.protocol.lineage import maker_of
from tests.simulation.client import Client


class Stranger(Client):
    """It has another job, or a checkpoint from elsewhere. If it is let in, it leaves at once."""

    def __init__(self, world, name, instance):
        super().__init__(world, name, listens=False)
        step = world.random.choice([1, 3, 1000])
        oddity = world.random.choice(
            [
                {"job": derived_job({"the model": "a stranger's"})},
                {"position": Position(step, instance), "lineage": ((instance, 1),)},
            ]
        )
        self.hello = m.Hello(name, instance=instance, stateful=True, **{"job": world.job} | oddity)

    def act(self):
        pass

    def greeting(self):
        return self.hello

    def welcomed(self, welcome):
        self.tell(m.Leave())
        self.exit()

    def refused(self, message):
        self.exit()


def check_welcome(chain, peer, welcome):
    """`welcome` answers the first `Hello` of `peer`."""
    hello, step = peer.hello, peer.hello.claimed.step
    assert welcome.job == hello.job or not welcome.company, "jobs stay apart"
    if isinstance(peer, Stranger):
        own_run = hello.lineage and hello.lineage[0] == welcome.lineage[0]  # It dialled twice.
        assert own_run or not welcome.company, "a stranger shares no run"
    elif step and hello.position and welcome.commit and welcome.commit.step >= step:
        maker = maker_of(hello.lineage, step)
        # A step that one run has made twice can't be told apart once its digest is forgotten.
        commits = [link.delivery.commit for link in chain.links.values() if link.run_id == maker]
        redone = sum(commit.step == step for commit in commits) > 1
        assert redone or passes(chain, welcome.commit.digest, hello), "no training is discarded"


def passes(chain, digest, hello):
    """Whether the steps that led to `digest` went through the checkpoint of `hello`."""
    while digest != hello.position.digest and digest in chain.links:
        digest = chain.links[digest].delivery.commit.previous
    return digest == hello.position.digest
