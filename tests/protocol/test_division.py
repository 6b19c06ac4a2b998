"""Dividing a gradient's blocks so that the busiest link has least to do."""

import itertools
import random

import pytest

from gradnet.protocol.planning.cost import divide, link_of


def seconds(machines, contributors, counts, collected=False, relayed=()):
    """A byte of the gradient, counted flow by flow. The first machine is the coordinator's."""
    times = []
    for index, ((rate, here), count) in enumerate(zip(machines, counts, strict=True)):
        share = count / sum(counts)
        load = here * (1 - share) + (contributors - here) * share
        if collected:
            load += share if index else 1 - share
        if not index:
            load += sum(2 * far * n / sum(counts) for far, n in zip(relayed, counts, strict=False))
        times.append(load / rate)
    return max(times)


def divided(machines, contributors, blocks, collected=False, relayed=()):
    links = (
        link_of(rate, here, contributors, collected, index == 0, *relayed[index : index + 1])
        for index, (rate, here) in enumerate(machines)
    )
    counts = divide(tuple(links), blocks)
    assert sum(counts) == blocks
    assert min(counts) >= 0
    return counts


@pytest.mark.parametrize("n", [2, 3, 4, 8, 32])
def test_equal_links_reach_the_byteps_optimum_for_any_number_of_spare_machines(n):
    for k in range(n + 1):
        machines = [(1.0, 0)] * k + [(1.0, 1)] * n
        optimum = 2 * n * (n - 1) / (n**2 + k * n - 2 * k)
        assert seconds(machines, n, divided(machines, n, 10**6)) == pytest.approx(optimum, rel=1e-4)


@pytest.mark.parametrize("collected", [False, True])
def test_no_other_division_of_the_blocks_is_faster(collected):
    choose = random.Random(0).choice
    for _ in range(150):
        machines = [(choose([1, 1, 2, 5, 20]), choose([0, 1, 1, 2])) for _ in range(choose([2, 4]))]
        # With half of the contributors or more on one machine, the next test applies.
        least = 2 * max(here for _, here in machines) + 2
        n, blocks = max(least, sum(here for _, here in machines)) + choose([0, 3]), choose([1, 7])
        others = itertools.product(range(blocks + 1), repeat=len(machines))
        how = collected, [0, *(choose([0, 0, 1, 2]) for _ in machines[1:])]
        best = min(seconds(machines, n, c, *how) for c in others if sum(c) == blocks)
        ours = seconds(machines, n, divided(machines, n, blocks, *how), *how)
        assert ours == pytest.approx(best), (machines, n, blocks)


@pytest.mark.parametrize("here", [2, 3])
def test_a_machine_with_half_the_contributors_or_more_reduces_everything(here):
    machines = [(1.0, 0), (1.0, here), *[(1.0, 1)] * (4 - here)]
    assert divided(machines, 4, 100)[1] == 100
