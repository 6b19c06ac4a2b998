"""The built-in trainer: the time of a step against PyTorch, and what checkpointing saves."""

import itertools
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import gradnet
from benchmarks.figures import MIB, Figure, milliseconds
from gradnet.train.mlp import mlp
from gradnet.train.trainer import Trainer

BATCH = 256
WIDTH = 512
HIDDEN = [WIDTH, WIDTH]
CLASSES = 10
BLOCKS = 32
ROUNDS = 9
STEPS = 15


def trainer() -> Iterator[Figure]:
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((BATCH, WIDTH), np.float32), rng.integers(CLASSES, size=BATCH)
    for optimizer in ("sgd", "adamw"):
        config = gradnet.TrainerConfig.model_validate({"optimizer": optimizer, "lr": 1e-4})
        steps = _own_step(config, x, y), _torch_step(config, x, y)
        with threadpool_limits(1):  # The two take turns, so that drift touches both alike.
            rounds = [[timeit.timeit(step, number=STEPS) for step in steps] for _ in range(ROUNDS)]
        own, theirs = (median(times) / STEPS for times in zip(*rounds, strict=True))
        yield Figure(
            f"MLP step, {optimizer}, batch {BATCH}, {len(HIDDEN)} hidden layers of {WIDTH}",
            f"{milliseconds(own)}, PyTorch {milliseconds(theirs)}: {own / theirs:.2f}x its time",
            "at most 2x",
            own <= 2 * theirs,
        )
    with threadpool_limits(1):
        (kept, fast), (cut, slow) = _deep_model_cost(False), _deep_model_cost(True)
    yield Figure(
        f"peak memory of a gradient, {BLOCKS} blocks",
        f"{cut / MIB:.0f} MiB with checkpointing, {kept / MIB:.0f} MiB without: "
        f"{cut / kept:.2f}x, in {slow / fast:.2f}x the time",
        "at most 0.5x",
        cut <= kept / 2,
    )


def _own_step(config: gradnet.TrainerConfig, x: Any, y: Any) -> Callable[[], None]:
    """All that a peer does but the exchange."""
    own = Trainer(mlp(HIDDEN), config, gradnet.DiffCompilerConfig(), example=x, outputs=CLASSES)
    result = partial(
        gradnet.Result, step=1, contributors=[], grad_norm=0, included=True, skipped=False
    )

    def step() -> None:
        own.add(x, y)
        gradients, weight, scalars = own.hand_over()
        own.apply(result(gradients=gradients, weight=weight, scalars=scalars, digest=""))

    return step


def _torch_step(config: gradnet.TrainerConfig, x: Any, y: Any) -> Callable[[], None]:
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential()
    for inputs, outputs in itertools.pairwise([WIDTH, *HIDDEN]):
        model.extend([torch.nn.Linear(inputs, outputs), torch.nn.ReLU()])
    model.append(torch.nn.Linear(WIDTH, CLASSES))
    optimizer = (
        torch.optim.SGD(model.parameters(), config.lr, config.momentum)
        if config.optimizer == "sgd"
        else torch.optim.AdamW(model.parameters(), config.lr)
    )
    x, y = torch.from_numpy(x), torch.from_numpy(y)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()

    return step


def _deep_model(net: Any, x: Any) -> Any:
    def residual(x: Any, i: int) -> Any:
        inner = np.tanh(x @ net.param(f"up{i}", (64, 256)))
        return x + inner @ net.param(f"down{i}", (256, 64)) / BLOCKS

    for i in range(BLOCKS):
        x = net.block(residual, x, i)
    return x @ net.param("head", (64, net.outputs))


def _deep_model_cost(checkpointing: bool) -> tuple[int, float]:
    """The peak of the bytes allocated in one call, gradients included, and a call's seconds."""
    config = gradnet.DiffCompilerConfig(gradient_checkpointing=checkpointing)
    model = gradnet.compile_model(_deep_model, config, outputs=CLASSES)
    x = np.random.default_rng(0).standard_normal((1024, 64), np.float32)
    call = partial(model, model.init(x), x, np.arange(len(x)) % CLASSES)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, median(timeit.repeat(call, number=1, repeat=5))
