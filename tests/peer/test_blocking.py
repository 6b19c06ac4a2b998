"""The blocking peer: its thread, signals and forks."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import gradnet
from tests.support.group import STREAMED, assert_mean, assert_one_answer, full, noise
from tests.support.waiting import until


def test_blocking_peers_agree_step_after_step(coordinator, size):
    hub = coordinator(start_peers=3)

    def train(index):
        with gradnet.connect(hub.url) as peer:
            return [peer.aggregate(noise(size, [n, index]), weight=index + 1) for n in range(4)]

    with ThreadPoolExecutor(3) as pool:
        for n, results in enumerate(zip(*pool.map(train, range(3)), strict=True)):
            assert_one_answer(results)
            assert_mean(results[0], [noise(size, [n, index]) for index in range(3)], [1, 2, 3])


def test_missed_yields_results_oldest_first_and_only_once(coordinator, size):
    hub = coordinator()
    with gradnet.connect(hub.url) as a:
        digests = [a.aggregate(noise(size)).digest for _ in range(3)]
        assert list(a.missed()) == []
        with gradnet.connect(hub.url) as b:
            assert next(b.missed()).digest == digests[0]
            assert [result.digest for result in b.missed()] == digests[1:]
            assert list(b.missed()) == []


def test_a_result_that_timed_out_comes_next(coordinator, size):
    hub = coordinator()
    with gradnet.connect(hub.url, name="a") as a, gradnet.connect(hub.url, name="b") as b:
        with pytest.raises(gradnet.StepTimeoutError):
            a.aggregate(full(size, 1), timeout=0.01)
        assert_one_answer([b.aggregate(full(size, 3)), a.aggregate(full(size, 100))])


async def test_it_works_inside_a_running_event_loop_as_in_a_notebook(coordinator):
    with gradnet.connect(coordinator().url) as peer:
        assert peer.aggregate(full(2, 1)).included
    peer.close()
    with pytest.raises(gradnet.DisconnectedError, match="closed"):
        peer.aggregate(full(2, 1))


def test_the_heartbeat_goes_on_while_the_caller_computes(coordinator):
    hub = coordinator(heartbeat_timeout=1)
    with gradnet.connect(hub.url) as peer:

        def compute():
            sum(n * n for n in range(500_000))
            (member,) = hub.get("/peers")
            assert member["state"] == "active"
            return member["heard_at"] - member["joined_at"] > 1.5

        until(compute)
        assert peer.aggregate(full(2, 1)).included


def test_ctrl_c_inside_aggregate_exits_and_the_others_go_on(coordinator, script, size):
    hub = coordinator(timeout="1h", heartbeat_timeout="1h")
    source = """
        import signal, sys, numpy, gradnet
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with gradnet.connect(sys.argv[1], name="b") as peer:
            peer.aggregate(numpy.full(int(sys.argv[2]), 100, "float32"))
    """
    with gradnet.connect(hub.url, name="a") as a:
        process = script(source, hub.url, size)
        until(lambda: hub.stats()["pending_steps"])
        process.signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
        assert process.stderr.endswith("KeyboardInterrupt\n")
        assert (a.aggregate(full(size, 1)).gradients == 1).all()
    assert hub.stats()["failed_steps"] == 0


def test_a_result_that_ctrl_c_kept_from_the_caller_is_not_in_its_position(coordinator):
    hub = coordinator()

    def interrupt(*_):
        b.aggregate(full(2, 3))
        until(lambda: a.step == 1)
        raise KeyboardInterrupt

    def send():
        until(lambda: hub.stats()["pending_steps"])
        signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, interrupt)
    with gradnet.connect(hub.url) as a, gradnet.connect(hub.url) as b, ThreadPoolExecutor() as pool:
        pool.submit(send)
        with pytest.raises(KeyboardInterrupt):
            a.aggregate(full(2, 1))
        signal.signal(signal.SIGUSR1, before)
        assert (a.step, a.position["digest"]) == (0, "")
        assert [result.gradients[0] for result in a.missed()] == [2]
        assert a.position == b.position


def test_a_blocking_peer_leases_accumulates_and_releases(coordinator):
    with gradnet.connect(coordinator(target_weight=5).url) as peer:
        first = peer.lease(6, 3)
        peer.release(first)
        leases = [peer.lease(6, 3), peer.lease(6, 3)]
        assert leases[0].indices.tolist() == first.indices.tolist()
        assert (peer.ready(3), peer.ready(6)) == (False, True)
        assert peer.aggregate(full(2, 1), weight=6, leases=leases).included
        assert peer.epoch == 1


def test_a_program_that_forgets_to_close_leaves_in_good_order(coordinator, script):
    hub = coordinator()
    process = script("import sys, gradnet; gradnet.connect(sys.argv[1])", hub.url)
    assert (process.wait(), process.complaints) == (0, "")
    assert hub.get("/peers")[0]["state"] == "left"


def test_forked_children_neither_use_nor_end_the_parents_membership(coordinator, script):
    hub = coordinator()
    source = f"""
        import multiprocessing, os, sys, numpy, gradnet
        gradient = numpy.ones({STREAMED}, "float32")

        def child():
            try:
                peer.aggregate(gradient)
            except gradnet.GradnetError as error:
                print(error)
            peer.close()
            gradnet.connect(sys.argv[1], name="child", from_step="latest").close()

        with gradnet.connect(sys.argv[1], name="parent") as peer:
            peer.aggregate(gradient)
            worker = multiprocessing.get_context("fork").Process(target=child)
            worker.start()
            worker.join()
            peer.aggregate(gradient)
            if not os.fork():
                sys.exit()  # This child unwinds `with`, and runs the exit handlers.
            print(worker.exitcode, os.wait()[1], peer.aggregate(gradient).step)
    """
    url = hub.url.replace("127.0.0.1", "localhost")  # Resolving a name takes a thread.
    process = script(source, url, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (process.wait(), process.complaints) == (0, "")
    assert process.stdout.endswith("connect anew after a fork\n0 0 3\n")
    assert [peer["state"] for peer in hub.get("/peers")] == ["left", "left"]
    assert hub.stats()["retries"] == 0


def test_a_forked_child_does_not_keep_a_killed_peer_alive(coordinator, script):
    hub = coordinator(heartbeat_timeout="1h")
    source = """
        import os, sys, gradnet
        peer = gradnet.connect(sys.argv[1])
        print("port", peer.listen_url.rpartition(":")[2], "is open", flush=True)
        if not os.fork():
            print("child", os.getpid(), "waits")
        sys.stdin.read()
        os._exit(0)
    """
    process = script(source, hub.url)
    child = psutil.Process(int(process.expect(r"child (\d+) waits")[1]))
    process.signal(signal.SIGKILL)
    until(lambda: hub.get("/peers")[0]["state"] == "lost")
    port = int(process.expect(r"port (\d+) is open")[1])
    assert port not in [each.laddr.port for each in child.net_connections()]
    assert child.status() != psutil.STATUS_ZOMBIE
