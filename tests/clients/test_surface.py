"""The integrations' public names. tests/surface has the rules, and runs without the frameworks."""

import inspect

import gradnet.accelerate
import gradnet.lightning
import gradnet.transformers
from tests.surface.test_surface import compare


def lines():
    for module in (gradnet.accelerate, gradnet.lightning, gradnet.transformers):
        for name in module.__all__:
            thing = getattr(module, name)
            parameters = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
            yield from (f"{module.__name__}.{name}({key})" for key in parameters.parameters)
    added = set(dir(gradnet.accelerate.Accelerator)) - set(
        dir(gradnet.accelerate.Accelerator.__base__)
    )
    yield from (f"gradnet.accelerate.Accelerator.{name}" for name in added if name[0] != "_")


def test_names_and_signatures():
    compare("integrations.txt", (line for line in lines() if not line.endswith("(self)")))
