"""Four machines, each a network namespace with a home of its own, train on the digits."""

import signal
import sys

import pytest

from tests.security.wire import Network, invitation_of
from tests.support.namespace import Namespace
from tests.support.processes import GRADNET

pytest.importorskip("torch")

TRAIN = """
import hashlib, sys
import numpy as np, torch
from gradnet.torch import DistributedOptimizer
from gradnet.train.data.reading import DIGITS

table = torch.tensor(np.loadtxt(DIGITS, delimiter=","), dtype=torch.float32)
images, labels = table[:, :-1] / 16, table[:, -1].long()
own = torch.arange(int(sys.argv[1]), 1500, 3)
model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
with DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.003), model) as optimizer:
    print("joined")
    for last in (60, 150):
        input()
        while optimizer.global_step < last:
            batch = own[torch.randint(len(own), (32,))]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            print("gradient", model[2].bias.grad.numpy().tobytes().hex())
            optimizer.step(weight=len(batch))
            print("after step", optimizer.global_step)
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
right = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
print("finished", hashlib.sha256(weights).hexdigest(), right.item())
"""


@pytest.mark.parametrize(
    "clear", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["invitation", "insecure"]
)
def test_three_peers_train_through_a_restart_and_the_wire_shows_nothing(
    tmp_path, stopped_later, clear
):
    """The clear-text case shows that the search would find a token and gradients."""
    switch = Network(tmp_path, stopped_later)
    switch.namespace.ip("link add br0 up type bridge")
    hosts = [stopped_later(Namespace(switch.namespace)) for _ in range(4)]
    for number, host in enumerate(hosts):
        switch.namespace.plug_in(host, f"10.8.0.{number + 1}")
    given = {"GRADNET_INSECURE": "true", "GRADNET_TOKEN": "a-secret-of-this-run"} if clear else {}

    def run(number, *words, **env):
        env |= given | {"GRADNET_HOME": str(tmp_path / f"home-{number}")}
        return stopped_later(hosts[number].run(*words, env=env, cwd=tmp_path))

    wire = switch.capture()
    command = [*GRADNET, "coordinator", "--listen", "0.0.0.0:7700"]
    first = run(0, *command)
    invitation = "10.8.0.1" if clear else invitation_of(first)
    (tmp_path / "train.py").write_text(TRAIN)
    peers = [
        run(n, sys.executable, "train.py", n, GRADNET_COORDINATOR=invitation) for n in (1, 2, 3)
    ]
    for peer in peers:
        peer.expect("(?m)^joined$")
    for peer in peers:
        peer.tell()

    peers[0].expect("after step 20\n")
    first.signal(signal.SIGTERM)
    assert first.wait() == 0
    second = run(0, *command)
    assert clear or invitation_of(second) == invitation
    for peer in peers:
        peer.tell()
    assert [peer.wait() for peer in peers] == [0, 0, 0], [peer.stderr for peer in peers]

    ((_, accuracy),) = {peer.expect(r"finished (\S+) (\S+)").groups() for peer in peers}
    assert float(accuracy) > 0.85
    second.expect("rebuilt from")
    token, packets = given.get("GRADNET_TOKEN") or invitation.split(".")[-3], wire()
    lines = [line.split() for peer in peers for line in peer.stdout.splitlines()]
    gradients = [bytes.fromhex(words[1])[:16] for words in lines if words[0] == "gradient"]
    assert len(gradients) > 3 * 140
    assert len(packets) > 20 * 2**20
    assert (token.encode() in packets, any(g in packets for g in gradients[::10])) == (clear, clear)
    assert token not in "".join([first.stderr, second.stderr, *(peer.output for peer in peers)])
