"""One step from the callers' trees to the `Result`, through the real parts but without sockets."""

import asyncio
import itertools

import numpy as np

from gradnet.peer.result import make_result
from gradnet.protocol.messages import ShareFailed
from gradnet.reducer.pipeline import Pipeline
from gradnet.reducer.summation import Summation, non_finite
from gradnet.tensors.buffers import BufferPool
from gradnet.tensors.layout import BLOCK
from gradnet.tensors.packing import Packed
from gradnet.tensors.rules import NonFiniteError
from tests.protocol.scene import Scene

RULES = ["fedavg", "mean", "sum", "weighted_mean"]


def aggregate(trees, weights=None, *, reducer=None, **settings):
    """Aggregate `trees`, by peer name and in their order of arrival.

    Without a `reducer` they ride in the control messages. `weighted_mean` finds the `weights` in
    its config, and the peers send others.
    """
    weights = weights or dict.fromkeys(trees, 1.0)
    if settings.get("aggregation") == "weighted_mean":
        settings["peer_weights"], weights = weights, dict.fromkeys(trees, 7.0)
    scene, gradients = Scene(*trees, **settings), {}
    for name, tree in trees.items():
        gradients[name], skeleton = Packed.from_tree(tree)
        layout = gradients[name].layout
        data = None if reducer else gradients[name].read(layout, 0, layout.nbytes)
        scene.hand_in(name, weight=weights[name], layout=layout, data=data)
    while order := scene.order:
        size = order.layout.nbytes
        names = dict(zip(order.contributors, scene.contributors, strict=True))
        uploads = {n: gradients[name].read(order.layout, 0, size) for n, name in names.items()}
        scene.report(*reducer(order, uploads))
        if scene.order is order:
            scene.download(*names.values())
    return make_result(scene.history.get(1), True, (layout, skeleton))


def in_shards(blocks):
    """A reducer that cuts shards of these many blocks, in turn."""

    def reducer(order, uploads):
        summation, sizes = Summation(order), itertools.cycle(blocks)
        copies = [np.frombuffer(upload, np.uint8) for upload in uploads.values()]
        try:
            while summation.done < order.layout.nbytes:
                stop = min(summation.done + next(sizes) * BLOCK, order.layout.nbytes)
                summation.add([copy[summation.done :] for copy in copies], stop)
        except NonFiniteError as error:
            return non_finite(order, error), None
        return summation.result(), summation.wire

    return reducer


def pipelined(random):
    """A reducer whose uploads arrive in random pieces and at random paces."""

    async def upload(pipeline, node, data):
        largest = random.choice([BLOCK // 3, BLOCK, 5 * BLOCK])
        while data:
            room = await pipeline.wait_for_room(node)
            size = min(random.randint(1, largest), len(room))
            room[:size] = data[:size]
            pipeline.add_received(node, size)
            data = data[size:]
            for _ in range(random.randrange(3)):
                await asyncio.sleep(0)
        pipeline.confirm(node)

    async def download(pipeline):
        return b"".join([bytes(shard) async for (shard,) in pipeline.shards()])

    async def run(order, uploads):
        outcomes = []
        pipeline = Pipeline(order, outcomes.append, BufferPool(), BufferPool())
        streams = [download(pipeline), *(upload(pipeline, *item) for item in uploads.items())]
        downloaded, *_ = await asyncio.gather(*streams)
        (outcome,) = outcomes
        if isinstance(outcome, ShareFailed):
            assert len(downloaded) == order.layout.nbytes
        else:
            assert downloaded == pipeline.wire.tobytes()
        return outcome, pipeline.wire

    return lambda order, uploads: asyncio.run(asyncio.wait_for(run(order, uploads), 30))
