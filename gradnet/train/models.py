"""Finding the model that `--model` names."""

import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from gradnet.errors import ConfigError
from gradnet.errors.wording import nearest
from gradnet.train.compiler import Model
from gradnet.train.config import MLP
from gradnet.train.mlp import mlp


def load_model(name: str, hidden: Sequence[int] = ()) -> Model:
    """The MLP with these hidden widths, or import `MODULE:FUNCTION` or `FILE.py:FUNCTION`."""
    if name == MLP:
        return mlp(hidden)
    source, _, function = name.rpartition(":")
    module = _import(source)
    model: Model | None = getattr(module, function, None)
    if model is None:
        meant = nearest(function, [key for key, value in vars(module).items() if callable(value)])
        where = getattr(module, "__file__", None) or source
        hint = f"; did you mean {meant}?" if meant else ""
        raise ConfigError(f"{where} has no function {function}{hint}")
    if not callable(model):
        raise ConfigError(f"model {name} is of type {type(model).__name__}, not a function")
    return model


def _import(source: str) -> ModuleType:
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"can't find the model's file {file}")
    directory, name = (file.parent, file.stem) if file else (Path.cwd(), source)
    if not all(name.split(".")) or "/" in name or (file and "." in name):
        raise ConfigError(f"{source} can't be imported; expected a name like models or models.py")
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))  # For good: the model may import more when it runs.
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(f"no module {name} in {directory} or installed") from None
        raise ConfigError(f"importing {source} failed: {_describe(error)}") from error
    own = file or directory / f"{name}.py"
    if own.is_file() and Path(getattr(module, "__file__", None) or "").resolve() != own.resolve():
        raise ConfigError(f"{own} has the name of another module, {module.__name__}; rename it")
    return module


def _describe(error: Exception) -> str:
    """The error, at the line of the user's module that led to it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
