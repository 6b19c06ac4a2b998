"""An array that has to be copied is measured first."""

import sys

import pytest

PEER = """
    import resource, sys, numpy, psutil, gradnet

    wide = numpy.zeros((2**14, 2**14), numpy.float32)
    huge = {"transposed": wide.T, "broadcast": numpy.broadcast_to(wide[0], wide.shape)}
    huge["swapped"] = wide.view(wide.dtype.newbyteorder())
    with gradnet.connect(sys.argv[1]) as peer:
        peer.aggregate({"w": None}, weight=0)
        room = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        for name, array in huge.items():
            try:
                peer.aggregate({"w": array})
            except gradnet.GradientError as error:
                print(name, error)
        print(peer.aggregate({"w": numpy.arange(60_000.0).reshape(2, -1).T}).gradients["w"][1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(("limit", "cause"), [("1MiB", "max_gradient_bytes"), ("2GiB", "memory")])
def test_one_beyond_a_limit_or_the_memory_is_refused(coordinator, script, limit, cause):
    peer = script(PEER, coordinator(max_gradient_bytes=limit).url)
    assert peer.wait() == 0, peer.output
    transposed, broadcast, swapped, row = peer.stdout.splitlines()
    assert cause in transposed
    assert cause in broadcast
    assert "allocate" in swapped
    assert [float(word) for word in row.strip("[]").split()] == [1, 30_001]
