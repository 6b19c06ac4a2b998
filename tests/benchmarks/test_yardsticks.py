"""What the benchmarks measure against: the best plan, the firewall, and the check of a result."""

import contextlib
import json
import random
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import relaying
from benchmarks.network import Firewall, NoNamespacesError, shaped_hosts
from benchmarks.rows import ROWS
from benchmarks.worker import Work, gradient_for

DIALLER = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor

def dial(address):
    try:
        socket.create_connection((address, 7700), timeout=2).close()
    except TimeoutError:
        return False
    return True

with socket.create_server((sys.argv[1], 7700)), ThreadPoolExecutor(8) as pool:
    print("listening", flush=True)
    print(json.dumps(list(pool.map(dial, json.loads(input())))), flush=True)
    sys.stdin.read()
"""


def test_the_best_plan_of_the_blocked_row_moves_ten_sevenths_of_a_vector():
    relayed = relaying.relayed_peers(ROWS["blocked"].firewall, range(1, 5))
    assert relayed == [1, 1, 0, 0]
    assert relaying.best_seconds([1] * 5, relayed, 1) == pytest.approx(10 / 7)


def test_two_peers_that_can_only_dial_out_need_the_relay():
    assert relaying.relayed_peers(Firewall(dial_out_only=(1, 3)), range(1, 5)) == [1, 0, 1, 0]


def test_the_best_plan_is_that_of_a_linear_programme():
    linprog = pytest.importorskip("scipy.optimize").linprog
    rng = random.Random(0)
    for _ in range(40):
        n = rng.randint(3, 8)
        rates = [rng.choice((1, 1, 2, 10)) for _ in range(1 + n)]
        relayed = [rng.randrange(n) for _ in range(n)]
        loads = np.diag([n, *[n - 2] * n]).astype(float)  # A row for each link.
        loads[0, 1:] = 2 * np.array(relayed)
        best = linprog(  # The unknowns are the shares, and then the time.
            [*[0] * (1 + n), 1],
            A_ub=np.column_stack([loads, -np.array(rates)]),
            b_ub=[0, *[-1] * n],
            A_eq=[[*[1] * (1 + n), 0]],
            b_eq=[1],
        )
        assert relaying.best_seconds(rates, relayed, 1) == pytest.approx(best.fun, rel=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_wrong_element_or_a_stale_result_fails_the_check(dtype):
    gradients = [gradient_for(Work(2**20, dtype=dtype), rank) for rank in range(4)]
    for gradient in gradients:
        gradient.mark(5)
    first = gradients[0]
    parts = [gradient.tensors[0].astype(np.float64) for gradient in gradients]
    mean = np.mean(parts, axis=0).astype(first.buffer.dtype)
    first.check_marks([mean], range(4), 5)
    first.check_whole(([mean], range(4)), None)
    with pytest.raises(AssertionError, match="stale"):
        first.check_marks([mean], range(4), 6)
    mean[-2] += 0.25
    with pytest.raises(AssertionError, match="wrong"):
        first.check_whole(([mean], range(4)), None)


@pytest.mark.slow
def test_the_firewall_drops_the_dials_that_it_should_without_an_answer():
    row = ROWS["blocked"]
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(shaped_hosts(row.megabits, firewall=row.firewall))
        except NoNamespacesError as error:
            pytest.skip(str(error))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        diallers = [
            stack.enter_context(
                subprocess.Popen(
                    [*host.prefix, sys.executable, "-c", DIALLER, host.address], **pipes
                )
            )
            for host in hosts
        ]
        assert all(dialler.stdout.readline() for dialler in diallers)
        for dialler in diallers:
            print(json.dumps([host.address for host in hosts]), file=dialler.stdin, flush=True)
        reached = [json.loads(dialler.stdout.readline()) for dialler in diallers]
    dropped = {(a, b) for a in range(5) for b in range(5) if not reached[a][b]}
    assert dropped == {(1, 2), (2, 1), (0, 4), (1, 4), (2, 4), (3, 4)}
