"""A table of routes, from which come both what is served and its OpenAPI document."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from aiohttp import web
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from gradnet import __version__
from gradnet.monitor.reports import Report
from gradnet.transport.responses import http_error, json_response

_DESCRIPTION = (
    "The routes by which to watch a run. Times of day are Unix seconds. A number that isn't finite "
    "is null."
)
_REFUSALS = {
    "401": "The token is missing or wrong.",
    "403": "The coordinator has no token, and the request came by a proxy or from a foreign page.",
    "503": "The coordinator has its max_connections. The monitor token is let in even so.",
}


class Health(Report):
    status: Literal["ok"]


class Error(Report):
    error: str
    """The reason."""


class Parameter(NamedTuple):
    """A whole number, in the path if that names it and else in the query."""

    name: str
    description: str
    default: int | None = None


class Operation(NamedTuple):
    """A GET route that answers with JSON. `answer` takes the parameters as keywords."""

    path: str
    name: str
    summary: str
    model: Any
    answer: Callable[..., object]
    parameters: Sequence[Parameter] = ()
    missing: str = ""
    """When it answers 404, if ever."""
    public: bool = True
    """False for what only the dashboard and `gradnet stats` read, which may change with them."""

    def served(self) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            numbers = {}
            for name, _, default in self.parameters:
                text = request.match_info.get(name, request.query.get(name))
                numbers[name] = default if text is None else _whole_number(text, name)
            return json_response(self.answer(**numbers))

        return web.get(self.path, handle)


def _whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise http_error(web.HTTPBadRequest, f"{what} must be a whole number, not {text[:40]!r}")
    return int(text)


class _AsSent(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        return True  # An answer has every field, also those that have a default.

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        if described.get("additionalProperties") == {"type": "number"}:  # A norm may overflow.
            described["additionalProperties"] = {"type": ["number", "null"]}
        return described


def document(routes: Iterable[Operation]) -> dict[str, Any]:
    """Describes the public `routes`, and the `/healthz` that every server has."""
    health = Operation("/healthz", "health", "Whether the coordinator serves.", Health, dict)
    table = [health, *(route for route in routes if route.public)]
    mode: Literal["serialization"] = "serialization"
    found, shared = TypeAdapter.json_schemas(
        [(model, mode, TypeAdapter(model)) for model in (Error, *(route.model for route in table))],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsSent,
    )

    def response(description: str, model: Any) -> dict[str, Any]:
        content = {"application/json": {"schema": found[model, mode]}}
        return {"description": description, "content": content}

    def operation(route: Operation) -> dict[str, Any]:
        errors = {
            "400": "A parameter is not a whole number." if route.parameters else "",
            "404": route.missing,
            **({} if route is health else _REFUSALS),
        }
        return {
            "operationId": f"get_{route.name}",
            "summary": route.summary,
            "parameters": [_parameter(each, route.path) for each in route.parameters],
            # The empty choice is for a coordinator that has no token.
            "security": [] if route is health else [{"token": []}, {}],
            "responses": {"200": response(route.summary, route.model)}
            | {status: response(why, Error) for status, why in sorted(errors.items()) if why},
        }

    token = {"type": "http", "scheme": "bearer", "description": "The run's or the monitor token."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "gradnet", "version": __version__, "description": _DESCRIPTION},
        "servers": [{"url": "."}],  # Beside the document, so also behind a path prefix.
        "paths": {route.path: {"get": operation(route)} for route in table},
        "components": {"schemas": shared["$defs"], "securitySchemes": {"token": token}},
    }


def _parameter(parameter: Parameter, path: str) -> dict[str, Any]:
    name, description, default = parameter
    in_path = f"{{{name}}}" in path
    schema = {"type": "integer", "minimum": 0, "exclusiveMaximum": 10**18}
    return {
        "name": name,
        "in": "path" if in_path else "query",
        "required": in_path,
        "description": description,
        "schema": schema if default is None else schema | {"default": default},
    }
