"""Print a pip constraint for each lower bound in pyproject.toml, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"

project = tomllib.loads(PYPROJECT.read_text())["project"]
unbounded = [each for each in project["dependencies"] if ">=" not in each]
if unbounded:
    raise SystemExit(f"{PYPROJECT} gives no lower bound for {', '.join(unbounded)}")
extras = project["optional-dependencies"].values()
requirements = [*project["dependencies"], *(each for extra in extras for each in extra)]
bounds = (re.match(r"([\w.-]+)[^;]*>=([\w.]+)", each) for each in requirements)
print(*sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}), sep="\n")
