"""The promises about the way by which a share travels."""


def check_way(peer, stream):
    """`peer` is uploading on `stream`."""
    assert stream.way in peer.ways, "the coordinator is told of a detour before it is used"
    callee = stream.other.host
    if stream.way == "direct":
        assert not callee.behind_router, "no dial gets through a router"
    elif stream.way == "reversed":
        assert peer.listens, "a peer that only dials out is never dialled"
