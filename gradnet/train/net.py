"""`net`, through which a model function gets parameters, blocks and discrete operations."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive
from autograd.tracer import getval
from numpy.typing import ArrayLike

from gradnet.errors import ConfigError
from gradnet.tensors.layout import Array
from gradnet.train.blocks import checkpoint
from gradnet.train.config import DiffCompilerConfig
from gradnet.train.tape import Tape, Value

Shape = tuple[int, ...]
Init = ArrayLike | Callable[[np.random.Generator, Shape], ArrayLike] | None
Seed = int | Sequence[int]
_Result = TypeVar("_Result")


class Net:
    """The first argument of a model function. It is valid for that one call.

    Attributes:
        outputs: How many columns the model must return: classes, or regression targets.
        training: False in `predict`.
    """

    def __init__(
        self,
        params: Mapping[str, Value],
        config: DiffCompilerConfig,
        outputs: int,
        *,
        noise: np.random.SeedSequence | None = None,
        tape: Tape | None = None,
        create: Callable[[str, Shape, Init], None] | None = None,
    ) -> None:
        self.outputs = outputs
        self.training = noise is not None
        self._params = params
        self._config = config
        self._noise = noise
        self._tape = tape
        self._create = create
        self._draws = 0

    def param(self, name: str, shape: int | Sequence[int], init: Init = None) -> Value:
        """The parameter called `name`. Asking again gives the same parameter.

        Args:
            init: A number, an array, or `function(rng, shape)` with `rng` seeded by the name. By
                default, He-normal for two or more axes (the last is the outputs), else zeros.
        """
        shape = _shape(name, shape)
        if self._create and name not in self._params:
            self._create(name, shape, init)
        if name not in self._params:
            raise ConfigError(
                f"the model asks for parameter {name!r}, which it doesn't have; "
                "it must ask for all of them in its first call, whatever the data"
            )
        value = self._params[name]
        if (actual := getval(value).shape) != shape:
            raise ConfigError(
                f"parameter {name!r} has shape {actual}, but the model asks for {shape}"
            )
        return value

    def block(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """`function(*args)`. With checkpointing, the backward pass recomputes its activations.

        The function may fetch parameters, close over values, hold further blocks, and return nested
        tuples, lists and dicts.
        """
        if not callable(function):
            raise ConfigError("net.block takes a function and its arguments: net.block(layer, x)")
        if self._tape is None or not self._config.gradient_checkpointing:
            return function(*args)
        draws = self._draws

        def with_same_noise(*args: Any) -> _Result:
            self._draws = draws
            return function(*args)

        name = getattr(function, "__qualname__", type(function).__name__)
        result: _Result = checkpoint(self._tape, with_same_noise, args, name)
        return result

    def round(self, x: Value) -> Value:
        """The nearest integers, ties to even. The surrogate is `x` itself."""
        return self._discrete(np.round(getval(x)), lambda: x)

    def sign(self, x: Value) -> Value:
        """-1 below zero, otherwise 1. The surrogate is tanh."""
        plain = getval(x)
        return self._discrete(np.sign(plain) + (plain == 0), lambda: _tanh(x))

    def choice(self, logits: Value) -> Value:
        """One-hot along the last axis: drawn from softmax(logits), or in `predict` the likeliest.

        The surrogate is softmax((logits + Gumbel noise) / temperature).
        """
        if isinstance(logits, list | tuple):
            logits = anp.array(logits)
        shape, dtype = np.shape(getval(logits)), np.result_type(getval(logits), np.float32)
        if not shape or not shape[-1]:
            raise ConfigError(f"net.choice needs options along the last axis, not shape {shape}")
        if self._noise is not None:
            self._draws += 1
            seed = np.random.SeedSequence(self._noise.entropy, spawn_key=[self._draws])
            logits = logits + np.random.default_rng(seed).gumbel(size=shape).astype(dtype)
        plain = getval(logits)
        hard = (np.arange(shape[-1]) == plain.argmax(axis=-1, keepdims=True)).astype(dtype)

        def softmax() -> Value:
            shifted = logits - plain.max(axis=-1, keepdims=True)
            odds = anp.exp(shifted / self._config.gumbel_temperature)
            return odds / anp.sum(odds, axis=-1, keepdims=True)

        return self._discrete(hard, softmax)

    def _discrete(self, hard: Array, surrogate: Callable[[], Value]) -> Value:
        if not self.training:
            return hard
        return _through(surrogate(), hard) if self._config.straight_through else surrogate()


# Straight-through estimator. The usual soft + (hard - soft) equals hard only up to rounding.
_through = primitive(lambda soft, hard: hard)
defvjp(_through, lambda *_: lambda gradient: gradient)

# autograd's own rule divides by cosh², which overflows.
_tanh = primitive(lambda x: np.tanh(x))
defvjp(_tanh, lambda tanh, _: lambda gradient: gradient * (1 - tanh * tanh))


def initial_value(name: str, shape: Shape, init: Init, seed: int) -> Array:
    """Each name has its own generator, so that adding a parameter doesn't change the others."""
    rng = np.random.default_rng([seed, *name.encode()])
    if init is None:
        init = rng.normal(0, (2 / math.prod(shape[:-1])) ** 0.5, shape) if len(shape) > 1 else 0
    elif callable(init):
        init = init(rng, shape)
    try:
        value = np.broadcast_to(np.asarray(init, np.float32), shape).copy()
    except (TypeError, ValueError):
        raise ConfigError(
            f"init of parameter {name!r} must be a number, an array of shape {shape}, "
            "or a function(rng, shape) that returns one"
        ) from None
    if not np.isfinite(value).all():
        raise ConfigError(f"init of parameter {name!r} holds NaN or infinity")
    return value


def _shape(name: str, shape: Any) -> Shape:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ConfigError(f"a parameter's name must be printable text, not {name!r}")
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        sizes = (0,)
    if min(sizes, default=1) < 1:
        raise ConfigError(f"the shape of parameter {name!r} must be positive integers, not {shape}")
    return sizes
