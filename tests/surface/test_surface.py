"""The public surface is what the lists beside this file say.

A line that has been released is never changed or removed: programs are written against it. Add a
line for what is meant to become public, and make anything else private.
"""

from pathlib import Path

import gradnet
from tests.surface import listing


def compare(name, lines):
    listed, found = set(Path(__file__).with_name(name).read_text().splitlines()), set(lines)
    assert not listed - found, "This breaks users' programs:\n" + "\n".join(sorted(listed - found))
    assert not found - listed, f"New, and not in {name}:\n" + "\n".join(sorted(found - listed))


def test_python_names_and_signatures():
    compare("python.txt", listing.python())


def test_commands_and_flags():
    compare("commands.txt", listing.commands())


def test_routes_keys_and_metrics(coordinator):
    compare("routes.txt", listing.routes(coordinator(gradient_clipping=1)))


def test_stats_has_the_listed_keys(coordinator):
    listed = Path(__file__).with_name("routes.txt").read_text().splitlines()
    stats = coordinator().stats()
    assert {f"GET /stats {key}" for key in stats} <= set(listed)
    assert stats.keys() == gradnet.BackwardPassStats.model_fields.keys()
