"""A caller's own kinds of container: taking one apart, and making another like it.

Types are only ever taken from objects that the caller has handed over, never from a name.
"""

import contextlib
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from gradnet.tensors import jax_types

Children = dict[Any, Any]

_STANDARD = frozenset({dict, list, tuple, OrderedDict, defaultdict})


class Container(NamedTuple):
    kind: Literal["mapping", "list", "tuple", "named tuple", "record"]
    """A record is a dataclass, or a class that is registered with JAX as a pytree."""
    items: Children
    """By key, index or field name."""
    like: Callable[[Children], Any]
    """Makes a container of the same type from other items. It keeps none of `items` alive."""
    registered: bool = False
    """Whether its class is registered with JAX."""


def take_apart(node: Any) -> Container | None:
    """`node` as a `Container`, or `None` if it is no container."""
    cls: Any = type(node)
    named = isinstance(node, tuple) and hasattr(cls, "_make")
    # Ask JAX first: it knows which fields are static, and how they are nested.
    pytree = None if cls in _STANDARD else jax_types.take_apart(node)
    if pytree and not (named and tuple(pytree[0]) == cls._fields):
        return Container("record", *pytree, registered=True)
    if named:
        fields = dict(zip(cls._fields, node, strict=True))
        return Container("named tuple", fields, partial(_named_tuple, cls))
    if isinstance(node, list):
        return Container("list", dict(enumerate(node)), partial(_sequence, cls, list))
    if isinstance(node, tuple):
        return Container("tuple", dict(enumerate(node)), partial(_sequence, cls, tuple))
    if isinstance(node, Mapping):
        make = partial(cls, node.default_factory) if isinstance(node, defaultdict) else cls
        return Container("mapping", dict(node.items()), partial(_mapping, make))
    if dataclasses.is_dataclass(type(node)):
        names = [field.name for field in dataclasses.fields(cls) if hasattr(node, field.name)]
        return Container("record", {n: getattr(node, n) for n in names}, partial(_dataclass, cls))
    return None


def _named_tuple(cls: Any, items: Children) -> Any:
    return cls._make(items.values())


def _sequence(cls: Any, plain: Callable[[Iterable[Any]], Any], items: Children) -> Any:
    values = plain(items.values())
    with contextlib.suppress(Exception):  # A subclass may want other arguments.
        if list(map(id, made := cls(values))) == list(map(id, values)):
            return made
    return values


def _mapping(make: Callable[[Children], Any], items: Children) -> Any:
    with contextlib.suppress(Exception):  # Not every mapping can be made from a dict.
        if set(made := make(items)) == items.keys():
            return made
    return items


def _dataclass(cls: Any, items: Children) -> Any:
    """Skip `__init__`, which may take other arguments than the fields, or change them.

    Only fields are set. Any other attribute of the original was derived from the old values.
    """
    made = object.__new__(cls)
    for name, value in items.items():
        object.__setattr__(made, name, value)  # Also if it is frozen.
    return made
