"""`gradnet reducer`, and reducers as processes that are killed or frozen."""

import asyncio
import resource
import signal
import socket
import sys

import psutil
import pytest

from tests.sharded.site import WITHIN_A_SHARE
from tests.support import http
from tests.support.group import STREAMED, assert_mean, assert_one_answer, full, noise, step
from tests.support.waiting import until_async


@pytest.fixture
def reducer(command):
    """Starts the command under the name `r`. Gives the process and the URL that it announces."""

    async def start(hub, *flags, **options):
        process = command("reducer", hub.url, "--name=r", *flags, **options)
        return process, (await asyncio.to_thread(process.expect, r"listening on (\S+)"))[1]

    return start


async def test_it_serves_job_after_job_and_leaves_in_good_order(site, reducer, caplog):
    site = await site(token="secret")
    process, url = await reducer(site.hub, "--bandwidth=10Gbit", env={"GRADNET_TOKEN": "secret"})
    stats = site.hub.stats()
    assert (stats["reducers"], stats["members"], stats["state"]) == (["r"], 0, "idle")
    assert process.stdout == f"listening on {url}\n"
    runs = set()
    for size in (STREAMED, 2 * STREAMED):
        peers, gradients = await site.join("ab", listen=None), [noise(size, i) for i in range(2)]
        result, _ = await step(peers, gradients)
        assert_mean(result, gradients)
        runs.add((peers[0].run_id, result.step))
        await asyncio.gather(*(peer.close() for peer in peers))
    assert [number for _, number in runs] == [1, 1]
    assert http.request(url + "/stats")[0] == 401
    assert http.get(url + "/healthz") == {"status": "ok"}
    assert http.get(url + "/stats", "secret")["connected"]
    process.signal(signal.SIGTERM)
    assert (process.wait(), process.stderr) == (0, "")
    await until_async(lambda: "reducer r left" in caplog.messages)
    assert site.hub.stats()["reducers"] == []


async def test_it_outlives_a_restart_and_ends_with_a_coordinator_that_stops(site, daemon, reducer):
    site = await site(daemon())
    process, url = await reducer(site.hub)
    await site.join("ab", listen=None)
    await site.step()
    site.restart()
    await site.step_until(lambda: "r" in site.shares())
    assert http.get(url + "/stats")["shares_reduced"] >= 2
    site.hub.stop()
    assert process.wait() == 0
    assert "dialling the coordinator again" in process.stderr


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_signal_in_mid_share_loses_nothing(site, reducer, blow):
    site = await site(heartbeat_timeout=1.5 if blow == signal.SIGSTOP else 60)
    front = site.relay()
    process, front.target = await reducer(site.hub, f"--advertise={front.address}")
    await site.join("ab")
    await site.step_until(lambda: "r" in site.shares())
    stall = front.stall("upload", WITHIN_A_SHARE)
    stepping = asyncio.create_task(site.step())
    await until_async(lambda: stall.hits)
    process.signal(blow)
    await stepping
    assert site.shares().keys() == {"a", "b"}
    assert site.hub.stats()["failed_steps"] == 0
    if blow == signal.SIGSTOP:
        process.signal(signal.SIGCONT)
        await site.step_until(lambda: "r" in site.shares())
    assert "Traceback" not in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
async def test_a_reducer_without_the_memory_for_its_share_is_done_without(site, reducer, caplog):
    site = await site()
    process, url = await reducer(site.hub)
    limit = psutil.Process(process.pid).memory_info().vms + 24 * 2**20
    resource.prlimit(process.pid, resource.RLIMIT_AS, (limit, limit))
    results = await step(await site.join("ab", listen=None), [full(2**23, 1), full(2**23, 3)])
    assert_one_answer(results)
    assert (results[0].gradients == 2).all()
    assert "the share of r failed: it has no memory" in caplog.text
    assert http.get(url + "/stats")["connected"]


async def test_a_namesake_replaces_it(site, reducer):
    site = await site()
    process, _ = await reducer(site.hub)
    await site.reducer("r")
    assert process.wait() == 1
    assert process.stderr.endswith("another reducer took its name\n")
    assert site.hub.stats()["reducers"] == ["r"]


def test_a_mistake_gets_one_line(coordinator, command):
    hub = coordinator(token="secret")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        mistakes = {
            "did you mean --bandwidth": [hub.url, "--bandwith=1Gbit"],
            "--bandwidth": [hub.url, "--bandwidth=fast"],
            "already in use": [hub.url, "--listen", hub.url.removeprefix("http://")],
            "needs a token": [hub.url],
            "no coordinator at": [nowhere, "--connect-timeout=50ms"],
        }
        processes = {text: command("reducer", *words) for text, words in mistakes.items()}
        for text, process in processes.items():
            assert (process.wait(), process.stdout) == (2, "")
            [line] = process.stderr.splitlines()
            assert text in line
