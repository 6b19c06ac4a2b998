"""Commands in a network namespace whose one interface is not loopback, and what is on its wire."""

import sys

from tests.support.namespace import Namespace
from tests.support.processes import GRADNET

HOST = "10.9.0.1"
VALUE = b"\x00\x00\x28\x42" * 16
"""The gradient of `PEER`, as it looks in clear text."""
PEER = """
import contextlib, sys, numpy as np, gradnet
from gradnet.transport import memory_offer
memory_offer.offer = lambda connection: contextlib.nullcontext()  # As between two machines.
with gradnet.connect() as peer:
    for line in sys.stdin:
        result = peer.aggregate(np.full(200_000, 42, np.float32))
        print("step", result.step, "of", len(result.contributors), result.gradients.mean())
"""
_CAPTURE = """
import select, socket, sys
with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as wire:
    print("capturing")
    with open(sys.argv[1], "wb") as file:
        while wire in select.select([wire, sys.stdin], [], [])[0]:
            file.write(wire.recv(2**17))
"""


class Network:
    """Each `user` has a folder of their own, as on a machine of their own."""

    def __init__(self, folder, keep):
        self.namespace, self.folder, self._keep = keep(Namespace()), folder, keep
        self.namespace.add_address(HOST)

    def run(self, *words, user="owner", **variables):
        env = {f"GRADNET_{key.upper()}": value for key, value in variables.items()}
        env["GRADNET_HOME"] = str(self.folder / user)
        return self._keep(self.namespace.run(*words, env=env))

    def gradnet(self, *words, **options):
        return self.run(*GRADNET, *words, **options)

    def peer(self, user="friend", **variables):
        """It makes a step for each line that it is told."""
        return self.run(sys.executable, "-c", PEER, user=user, **variables)

    def capture(self):
        """Gives a function that ends the capture, and returns all packets."""
        process = self.run(sys.executable, "-c", _CAPTURE, self.folder / "capture")
        process.expect("capturing")

        def end():
            process.tell()
            assert process.wait() == 0, process.output
            return (self.folder / "capture").read_bytes()

        return end


def make_a_step(peers, number=1):
    for peer in peers:
        peer.tell()
    for peer in peers:
        peer.expect(f"step {number} of {len(peers)} 42.0")


def invitation_of(process):
    process.expect(r"invitation \S+\n")
    return process.stdout.partition("invitation ")[2].split()[0]
