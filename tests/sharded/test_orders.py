"""A reducer's orders may come twice."""

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Share
from gradnet.reducer.remote import RemoteReducer
from gradnet.tensors.rules import plain_sum
from gradnet.transport.named_tasks import NamedTasks
from tests.protocol.scene import LARGE


async def test_the_end_of_an_earlier_attempt_leaves_the_present_one_alone():
    reducer = RemoteReducer(None, print, NamedTasks(print))
    share = Share(1, 0, 1)
    plan = m.Plan(5, 1, LARGE, (share,))
    reducer.receive(m.Assign(5, 1, LARGE, share, (1, 2), plain_sum(2)))
    reducer.receive(m.Unassign(4, 1))
    assert reducer.own_stream(plan, 1)
    reducer.receive(m.Unassign(5, 1))
    assert not reducer.own_stream(plan, 1)
