"""What users' programs can rely on, read from the running code: one line for each thing."""

import contextlib
import dataclasses
import enum
import inspect
import io
import re
import typing

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import gradnet
import gradnet.torch
from gradnet.cli.describe import default_of, placeholder_of
from gradnet.cli.main import COMMANDS, main
from gradnet.cli.models import BY_COMMAND
from gradnet.monitor.reports import ReducerStats
from gradnet.train.net import Net
from tests.support import http

_SPECIAL = ("__call__", "__enter__", "__aenter__", "__iter__", "__len__")
_NOT_MADE_BY_USERS = (
    *("AsyncPeer", "AsyncStepFuture", "CompiledModel", "Lease"),
    *("Peer", "Result", "StepFuture", "net"),
)


def python():
    for module in (gradnet, gradnet.torch):
        for name in module.__all__:
            yield from _object(f"{module.__name__}.{name}", getattr(module, name))
    yield from _object("net", Net)  # What a model function is given.


def _object(name, thing):
    if not inspect.isclass(thing):
        yield from _function(name, thing)
    elif issubclass(thing, Exception):
        yield f"{name} is a {', '.join(base.__name__ for base in thing.__bases__)}"
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    else:
        yield from _members(name, thing)


def _members(name, kind):
    if issubclass(kind, BaseModel):
        yield from (f"{name}.{key}" for key in kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
    elif name.rpartition(".")[2] not in _NOT_MADE_BY_USERS:
        yield from _function(name, kind.__init__)
    for base in kind.__mro__:
        if not base.__module__.startswith("gradnet"):
            continue
        assigned = re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(base))
        yield from (f"{name}.{key}" for key in assigned)
        for key in vars(base):
            if key in _SPECIAL or not key.startswith(("_", "model_")):
                member = getattr(kind, key)
                whole = f"{name}.{key}"
                yield from _function(whole, member) if callable(member) else [whole]


def _function(name, function):
    """A keyword has a line of its own, so that adding one changes no other line."""
    positional, keywords = [], []
    for parameter in inspect.signature(function).parameters.values():
        bare = str(parameter.replace(annotation=parameter.empty))
        if isinstance(parameter.default, BaseModel):  # Its text would change with each new field.
            bare = f"{parameter.name}={type(parameter.default).__name__}()"
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            keywords += typing.get_args(parameter.annotation)[0].__annotations__
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords.append(bare)
        elif parameter.name != "self":
            positional.append(bare)
    awaited = " async" * inspect.iscoroutinefunction(function)
    yield f"{name}({', '.join(positional)}){awaited}"
    if positional and positional[-1].startswith("**"):  # Taking further keywords breaks no call.
        yield f"{name}({', '.join(positional[:-1])}){awaited}"
    yield from (f"{name}(*, {keyword})" for keyword in keywords)


def commands():
    """Each flag. One that is a setting is also a `GRADNET_*` variable and a key of the file."""
    for command in ("", *COMMANDS):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*filter(None, [command]), "--help"])
        settings = BY_COMMAND[command].model_fields if command in BY_COMMAND else {}
        for line in re.findall(r"^  (-\S.*?|[A-Z]+)(?:  .*)?$", text.getvalue(), re.MULTILINE):
            for flag in re.findall(r"(?:^|, )(-[\w-]+|[A-Z]+$)", line):
                words = ["gradnet", command, flag]
                if field := settings.get(key := flag[2:].replace("-", "_")):
                    words.append(field.annotation is not bool and placeholder_of(key, field))
                    words.append((default := default_of(field)) and f"= {default}")
                yield " ".join(filter(None, words))


def routes(coordinator):
    """The JSON routes with their keys, and the metrics, after two steps."""
    with gradnet.connect(coordinator.url, name="a", listen="127.0.0.1:0") as peer:
        for _ in range(2):
            peer.aggregate(np.ones(2), scalars={"loss": 1}, leases=peer.lease(4, 1))
        yield from (f"peer GET /stats {key}" for key in http.get(peer.listen_url + "/stats"))
        for family in text_string_to_metric_families(coordinator.get("/metrics").decode()):
            if family.name.startswith("gradnet"):
                labels = sorted({label for sample in family.samples for label in sample.labels})
                yield f"metric {family.name} {family.type} {','.join(labels)}".strip()
    yield from (f"reducer GET /stats {key}" for key in ReducerStats.model_fields)
    document = coordinator.get("/openapi.json")
    for path in ("/", "/metrics", "/openapi.json"):
        assert coordinator.get(path)
        yield f"GET {path}"
    for path, item in document["paths"].items():
        yield f"GET {path}"
        yield from (
            f"GET {path}?{each['name']}"
            for each in item["get"]["parameters"]
            if each["in"] == "query"
        )
        schema = item["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        yield from (f"GET {path} {key}" for key in _keys(schema, document, ""))


def _keys(schema, document, at):
    if reference := schema.get("$ref"):
        schema = document["components"]["schemas"][reference.rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from _keys(choice, document, at)
    for value in schema.get("enum", ()):
        yield f"{at} = {value}"
    for key, inner in schema.get("properties", {}).items():
        yield (path := f"{at}.{key}".lstrip("."))
        yield from _keys(inner, document, path)
    for key, mark in (("items", "[]"), ("additionalProperties", "{}")):
        if isinstance(schema.get(key), dict):
            yield from _keys(schema[key], document, at + mark)
