"""Reading `/metrics`, and the page that describes it."""

import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.pages import sample
from tests.support.processes import program

PAGE = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")


def families(hub):
    return list(text_string_to_metric_families(hub.get("/metrics").decode()))


def scrape(hub):
    """Each value, by its name without `gradnet_`, and with labels by a tuple of name and values."""
    values = {}
    for family in families(hub):
        for name, labels, value, *_ in family.samples:
            short = name.removeprefix("gradnet_")
            values[(short, *labels.values()) if labels else short] = value
    return values


def labels_of(values, name):
    return {key[1] for key in values if key[0] == name}


def file_in_page(name):
    return sample("metrics", f"# {name}\n").text


def promtool(*words, **options):
    done = subprocess.run([program("promtool"), *words], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
