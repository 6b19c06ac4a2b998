"""`launch --ray` on a real cluster of two nodes."""

import contextlib
import json
import re
import signal

import psutil
import pytest

from tests.cli.programs import ONE_STEP, alive, python, shell
from tests.cluster.nodes import HEAD, OTHER
from tests.support.processes import GRADNET
from tests.support.waiting import until

pytestmark = [pytest.mark.timeout(300), pytest.mark.slow]

# Leaves a process behind that has escaped its group.
LINGERS = """
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
print("pids", os.getppid(), os.getpid(), child.pid)
time.sleep(600)
"""
STEPS_UNTIL_TOLD = """
import gradnet, numpy
with gradnet.connect() as peer:
    open("token", "w").write(os.environ["GRADNET_TOKEN"])
    while not peer.aggregate(numpy.full(1, float(os.path.exists("enough")))).gradients[0]:
        if peer.step == 3:
            print("under way")
        time.sleep(0.02)
    print("ended at", peer.step)
"""


def command_lines(cluster):
    found = {}
    for process in (*cluster.processes(HEAD), *cluster.processes(OTHER)):
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process] = " ".join(process.cmdline())
    return found


def actors(cluster, kind=""):
    lines = command_lines(cluster)
    return [process for process in lines if re.match(rf"ray::{kind}\w*Actor", lines[process])]


@pytest.fixture(autouse=True)
def _nothing_is_left(cluster):
    yield
    until(lambda: not actors(cluster))


def test_workers_get_their_resources_and_join_a_coordinator_by_url(
    cluster, launch, stopped_later, tmp_path
):
    coordinator = stopped_later(cluster.run(*GRADNET, "coordinator", "--start-peers=2"))
    url = coordinator.expect(r"listening on (\S+)")[1]
    report = """
names = "NODE", "CUDA_VISIBLE_DEVICES", "MKL_NUM_THREADS"
print("has", *map(os.environ.get, names), os.getcwd(), file=sys.stderr)
"""
    demand = ["--cpus-per-worker=2", "--gpus-per-worker=1", "--resources-per-worker=ssd=1"]
    unset = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "")
    words = ["-n2", "--coordinator", url, *demand, *python(report + ONE_STEP)]
    process = launch(*words, cwd=tmp_path, env=unset)
    assert process.wait() == 0, process.output
    found = dict(re.findall(r"\[(\S+)\] has (.*)", process.stderr))
    assert sorted(found.values()) == [f"{OTHER} {gpu} 2 {tmp_path}" for gpu in (0, 1)]
    for name, *contributors in map(str.split, process.stdout.splitlines()):
        assert name.strip("[]") in found.keys() == set(contributors)
    assert len(process.stdout.splitlines()) == 2


def test_a_worker_is_restarted_so_often_and_the_run_starts_without_it(launch):
    crash = "if NAME == 'worker-1':\n    for n in range(3000): print(n)\n    sys.exit(7)\n"
    process = launch("-n2", "--max-restarts=1", "--log-format=json", *python(crash + ONE_STEP))
    assert process.wait() == 7, process.output
    assert re.findall(r"\[worker-1\] (.*)", process.stdout) == [str(n) for n in range(3000)] * 2
    assert "[worker-2] worker-2\n" in process.stdout
    records = [json.loads(line) for line in process.stderr.splitlines()]
    messages = [record["message"] for record in records]
    assert "worker-1 exited with status 7; restart 1 of 1" in messages
    assert "worker-1 exited with status 7; giving up on it" in messages
    assert ("joined", "worker-2") in [(r.get("event"), r.get("peer")) for r in records]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_launch(launch, number):
    process = launch("-n1", *python(LINGERS))
    started = [psutil.Process(int(pid)) for pid in process.expect(r"pids (.*)\n")[1].split()]
    try:
        process.signal(number)
        if number == signal.SIGINT:
            process.expect(r"\[worker-1\] interrupted")
            process.signal(number)
        assert process.wait() == (130 if number == signal.SIGINT else -number)
        until(lambda: not any(map(alive, started)))
    finally:
        for left in filter(alive, started):
            left.kill()


@pytest.mark.parametrize(
    "flag", ["--tls-self-signed", "--advertise=gateway", "--listen=0.0.0.0:7709"]
)
def test_the_coordinator_comes_back_and_its_token_stays_secret(cluster, launch, tmp_path, flag):
    process = launch("-n2", flag, *python(STEPS_UNTIL_TOLD), cwd=tmp_path)
    process.expect("under way")
    lines = command_lines(cluster)
    (coordinator,) = actors(cluster, "Coordinator")
    assert coordinator.nice() == psutil.Process().nice()
    coordinator.kill()
    process.expect("the coordinator died; restart 1 of 3")
    (tmp_path / "enough").touch()
    assert process.wait() == 0, process.output
    first, second = re.findall(r"ended at (\d+)", process.stdout)
    assert first == second
    assert "exited" not in process.stderr

    token = (tmp_path / "token").read_text()
    assert len(token) >= 32
    rest, invitations = re.subn(r"(?m)^invitation gradnet://.*", "", process.stdout)
    assert invitations == ("--listen" in flag)
    assert token not in rest + process.stderr + " ".join(lines.values())
    logs = [path for path in cluster.directory.rglob("*") if path.is_file()]
    assert logs
    assert [path for path in logs if token.encode() in path.read_bytes()] == []


def test_a_coordinator_out_of_restarts_ends_the_launch(cluster, launch):
    process = launch("-n1", "--max-restarts=0", *shell("echo up; sleep 600"))
    process.expect(r"\] up")
    (coordinator,) = actors(cluster, "Coordinator")
    coordinator.kill()
    assert process.wait() == 1
    assert process.stderr.endswith("launch: the coordinator died, and --max-restarts is 0\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n3 --cpus-per-worker=3", "can hold 2 of 3 workers of 3 CPU: it has 8 CPU on 2 nodes"),
        (
            "-n1 --resources-per-worker=tape=1 --placement-timeout=1",
            "worker-1 found no node with 1 CPU and 1 tape free within 1 s",
        ),
        (
            "-n1 --ray=127.0.0.1:1 --connect-timeout=0.5",
            "no Ray cluster at 127.0.0.1:1: connection",
        ),
        ("-n1 --resources-per-worker=TPU=3 --placement-timeout=1", "Ray refuses 1 CPU and 3 TPU"),
        (f"-n1 --listen={HEAD}:6379", f"can't listen on {HEAD}:6379: address already in use"),
    ],
)
def test_what_cannot_run_is_refused(launch, words, message):
    process = launch(*words.split(), *shell("echo started"))
    assert (process.wait(), process.stdout) == (2, "")
    assert message in process.stderr.splitlines()[-1]


def test_ctrl_c_ends_a_wait_for_room(launch):
    process = launch("-n1", "--gpus-per-worker=3", "--placement-timeout=1h", *shell("true"))
    process.expect("worker-1 waits up to 3600 s for Ray to place it with 1 CPU and 3 GPU")
    process.signal(signal.SIGINT)
    assert process.wait() == 130


def test_training_outlives_a_node(cluster, launch):
    """The node stays away for the next test. `--min-peers` makes the others wait."""
    process = launch("-n3", "--min-peers=3", "--epochs=100", address="auto")
    process.expect(r"step 1, epoch")
    cluster.remove(OTHER)
    moved = re.findall(rf"(\S+) is on node {OTHER}", process.stderr)
    assert 0 < len(moved) < 3
    for name in moved:
        process.expect(f"{name} was lost with its node or its Ray actor; restart 1 of 3")
        process.expect(f"{name} is on node {HEAD}")
        process.expect(f"{name} has taken the group's state")
    assert process.wait() == 0, process.output
    hashes = re.findall(r"model hash (\w+)", process.stdout)
    assert (len(hashes), len(set(hashes))) == (3, 1)


def test_losing_the_head_ends_the_launch(cluster, launch):
    """This must be the last test here. Ray dies on the head, while launch's process lives on."""
    impatient = {"RAY_gcs_rpc_server_reconnect_timeout_s": "5"}
    process = launch("-n1", *shell("echo up; sleep 600"), env=impatient)
    process.expect(r"\] up")
    cluster.remove(HEAD)
    assert process.wait() == 1
    assert "Failed to connect to GCS" in process.stderr
