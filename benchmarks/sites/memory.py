"""The peak resident memory of an FSDP2 site's ranks, beside that of FSDP2 without gradnet."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.figures import MIB, Figure, memory_of
from benchmarks.groups import Group, coordinator, gloo_store, started
from benchmarks.network import Host, shaped_hosts
from benchmarks.pytorch.team import SleepingLayers
from benchmarks.sites.jobs import SITES, Place

MODELS = tuple(SleepingLayers(width, 40, 0, 0) for width in (324, 1024))
"""16 and 160 MiB of parameters."""
RANKS = 3
STEPS = 2
"""Of each phase, and before it. Under DiLoCo they make a round."""
_MEGABITS = 10_000
_WORKER = "benchmarks.sites.memory_worker"
_IMPORTS = (_WORKER, "torch._dynamo")  # The first optimizer imports the second.


class Peaks(NamedTuple):
    """In bytes."""

    leader: int
    other: int
    """The highest of the other ranks."""


def figures(models: Sequence[SleepingLayers] = MODELS) -> Iterator[Figure]:
    """`models` are the smaller and the larger."""
    sizes = [4 * model.depth * model.width**2 for model in models]
    with shaped_hosts([_MEGABITS] * (1 + SITES)) as (hub, *hosts):
        plain = [_plain(model, hosts[0]) for model in models]
        yield Figure("a rank of FSDP2 without gradnet", _describe(plain, sizes))
        for scenario in (_averaging, _diloco):
            found = [scenario(model, hub, hosts) for model in models]
            for phase in found[0]:
                peaks = [phases[phase] for phases in found]
                leader = [each.leader - each.other for each in peaks]
                other = [each.other - base for each, base in zip(peaks, plain, strict=True)]
                yield Figure(f"{phase}, rank 0 beyond another rank", _describe(leader, sizes))
                yield Figure(f"{phase}, another rank beyond FSDP2", _describe(other, sizes))


def _describe(nbytes: Sequence[int], sizes: Sequence[int]) -> str:
    """The slope leaves out what a process needs for any model, such as code."""
    parts = (
        f"{each / MIB:.0f} MiB ({each / size:.2f}x a model of {size / MIB:.0f} MiB)"
        for each, size in zip(nbytes, sizes, strict=True)
    )
    return f"{', '.join(parts)}; slope {(nbytes[1] - nbytes[0]) / (sizes[1] - sizes[0]):.2f}"


def _plain(model: SleepingLayers, host: Host) -> int:
    with _site("plain", model, host) as site:
        site.run(STEPS)
        return _steps([site]).other


def _averaging(model: SleepingLayers, hub: Host, hosts: Sequence[Host]) -> dict[str, Peaks]:
    with (
        coordinator(hub) as daemon,
        _site("averaging", model, hosts[0], 0, daemon.url) as donor,
    ):
        donor.run(1)  # So that AdamW has its state.
        donor.ask("reset")
        with _site("averaging", model, hosts[1], 1, daemon.url) as joiner:
            both = _together([donor, joiner])
            both.ask("meet")
            phases = {"joining": _peaks([joiner]), "donating": _peaks([donor])}
            both.run(STEPS)  # Meanwhile the links are measured, and the plan settles.
            phases = {"ordinary steps": _steps([donor, joiner]), **phases}
            _check(both, daemon.ask(f"/steps?limit={STEPS}")[0])
    return phases


def _diloco(model: SleepingLayers, hub: Host, hosts: Sequence[Host]) -> dict[str, Peaks]:
    with (
        coordinator(hub, f"--start-peers={SITES}") as daemon,
        _site("diloco", model, hosts[0], 0, daemon.url) as first,
        _site("diloco", model, hosts[1], 1, daemon.url) as second,
    ):
        both = _together([first, second])
        both.run(STEPS)
        peaks = _steps([first, second])
        _check(both, daemon.ask("/steps")[0])
    return {"DiLoCo's round": peaks}


@contextlib.contextmanager
def _site(
    system: str, model: SleepingLayers, host: Host, site: int = 0, url: str = ""
) -> Iterator[Group]:
    with gloo_store() as store:

        def words(rank: int) -> list[str]:
            place = Place(site, rank, RANKS, host.address, store, url)
            return [_WORKER, json.dumps([system, model, place])]

        with started([host] * RANKS, words, _IMPORTS) as group:
            yield group


def _together(sites: Sequence[Group]) -> Group:
    return Group([worker for site in sites for worker in site.workers])


def _steps(sites: Sequence[Group]) -> Peaks:
    """The peaks of `STEPS` further steps."""
    _together(sites).ask("reset")
    _together(sites).run(STEPS)
    return _peaks(sites)


def _peaks(sites: Sequence[Group]) -> Peaks:
    """Since the last reset, and the highest of the sites."""
    found = [[memory_of(worker.pid, "VmHWM") for worker in site.workers] for site in sites]
    return Peaks(max(ranks[0] for ranks in found), max(max(ranks[1:]) for ranks in found))


def _check(both: Group, records: Sequence[Any]) -> None:
    assert len(set(both.ask("digest"))) == 1, "the sites' models differ"
    assert all(record["contributors"] == SITES for record in records), "a step left a site out"
