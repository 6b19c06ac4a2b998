"""Real text that needs no download: the documentation inside Python and its packages."""

import ast
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np

PACKAGES = ("numpy", "scipy", "sklearn", "torch")
FOLDS = 20
"""One of so many documents is held out."""

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "testing", "idle_test"}
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def docstrings() -> dict[str, str]:
    """A document for each source file. A docstring that recurs is kept only the first time."""
    seen: set[str] = set()
    documents = {}
    names, paths = zip(*_sources(), strict=True)
    with ProcessPoolExecutor() as pool:
        for name, found in zip(names, pool.map(_docstrings_in, paths, chunksize=16), strict=True):
            if new := [text for text in dict.fromkeys(found) if text and text not in seen]:
                seen.update(new)
                documents[name] = "\n\n".join(new)
    return documents


def save(documents: Mapping[str, str], path: Path) -> tuple[int, int]:
    """Write the text for training and the held-out text as ASCII codes. Gives their lengths."""
    parts: tuple[list[str], list[str]] = ([], [])
    for name, text in documents.items():
        parts[zlib.crc32(name.encode()) % FOLDS == 0].append(text)
    training, held_out = (
        np.frombuffer("\n\n".join(part).encode("ascii", "replace"), np.uint8) for part in parts
    )
    np.savez(path, training=training, held_out=held_out)
    return len(training), len(held_out)


def _docstrings_in(path: Path) -> list[str | None]:
    nodes = ast.walk(ast.parse(path.read_bytes()))
    return [ast.get_docstring(node) for node in nodes if isinstance(node, _DOCUMENTED)]


def _sources() -> Iterator[tuple[str, Path]]:
    roots = {"stdlib": Path(sysconfig.get_path("stdlib"))}
    for package in PACKAGES:
        if not (spec := find_spec(package)) or not spec.origin:
            raise ModuleNotFoundError(f"the text includes {package}'s docstrings; install it")
        roots[package] = Path(spec.origin).parent
    for package, root in roots.items():
        for path in sorted(root.rglob("*.py")):
            inner = path.relative_to(root)
            if _SKIPPED.isdisjoint(inner.parts):
                yield f"{package}/{inner.as_posix()}", path
