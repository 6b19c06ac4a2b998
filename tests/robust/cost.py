"""`python -m tests.robust.cost` times one reducer's arithmetic, for docs/aggregation.md."""

import timeit

import numpy as np

from gradnet.reducer.summation import Summation
from tests.protocol.scene import Scene, layout_of
from tests.support.group import noise

NAMES, SIZE, SHARD = "abcdefgh", 2**22, 2**18
SETTINGS = [{}, {"max_peer_norm": 1e9}, {"aggregation": "median"}, {"aggregation": "trimmed_mean"}]


def seconds_for(settings):
    scene, layout = Scene(*NAMES, **settings), layout_of(w=(SIZE,))
    scene.hand_in(*NAMES, layout=layout, data=None)
    copies = [noise(SIZE, seed).view(np.uint8) for seed in range(len(NAMES))]

    def reduce():
        summation = Summation(scene.order)
        for start in range(0, layout.nbytes, SHARD):
            summation.add([copy[start:] for copy in copies], start + SHARD)

    return min(timeit.repeat(reduce, number=1, repeat=7))


if __name__ == "__main__":
    for settings in SETTINGS:
        print(f"{settings or 'fedavg'}: {1e3 * seconds_for(settings):.0f} ms")
