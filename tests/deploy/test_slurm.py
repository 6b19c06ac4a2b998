"""deploy/slurm/gradnet.sbatch, with stand-ins for srun and scontrol, and both scripts' form."""

import re
import shlex
import signal

import psutil
import pytest

from tests.deploy.host import ROOT, check, hashes
from tests.deploy.slurm import sbatch
from tests.support import http
from tests.support.waiting import until

SCRIPT = ROOT / "deploy/slurm/gradnet.sbatch"
SCRIPTS = sorted(SCRIPT.parent.iterdir())


def children(job, word):
    return [p for p in psutil.Process(job.pid).children() if word in p.cmdline()]


@pytest.mark.slow
def test_a_job_that_reaches_its_time_limit_resumes(host):
    job = sbatch(host, SCRIPT, "--epochs", "100000")
    url, watch = job.expect(r"to watch (\S+): (.*)\n").groups()
    run_dir = host.folder("a shared folder") / "gradnet-17"
    assert (run_dir / "monitor.env").stat().st_mode & 0o077 == 0
    token = re.search(r"GRADNET_TOKEN=(\w+)", (run_dir / "monitor.env").read_text())[1]
    assert http.request(f"{url}/stats")[0] == 401
    until(lambda: http.get(f"{url}/stats", token)["step"] > 10)
    (coordinator,) = children(job, "coordinator")
    assert coordinator.environ()["GRADNET_MONITOR_TOKEN"] == token
    once = host.start(["bash", "-c", watch.replace("--watch", "--json")], {})
    assert once.wait() == 0, once.output

    # Slurm signals every process of the step, and at the limit itself the batch script too.
    (srun,) = children(job, "launch")
    for process in [*srun.children(recursive=True), job.popen]:
        process.send_signal(signal.SIGTERM)
    assert job.wait() == 143, job.output
    assert not coordinator.is_running()
    assert not hashes(job)
    assert token not in job.output

    assert "saved step" in job.output, job.output
    saved = max(map(int, re.findall(r"saved step (\d+)", job.output)))
    job = sbatch(host, SCRIPT, "--epochs", str(saved // 20 + 10))  # An epoch has over 20 steps.
    assert job.wait() == 0, job.output
    assert "resuming from" in job.output
    first, second = hashes(job)
    assert first == second
    assert (run_dir / "out/model.safetensors").exists()


def test_a_command_of_ones_own_is_started_again_after_a_crash(host):
    source = """
import os, pathlib, numpy, gradnet
if os.environ["SLURM_PROCID"] == "1" and not (crashed := pathlib.Path("crashed")).exists():
    crashed.touch()
    raise SystemExit(1)
with gradnet.connect() as peer:
    print("a step of", len(peer.aggregate(numpy.ones(1)).contributors))
"""
    run_dir = host.folder()
    # Nothing listens at the proxy, and the job makes a token of its own.
    variables = {"https_proxy": "http://127.0.0.1:9090", "GRADNET_TOKEN_FILE": "absent"}
    job = sbatch(host, SCRIPT, "--", "python", "-c", source, RUN_DIR=str(run_dir), **variables)
    assert job.wait() == 0, job.output
    assert job.stdout.count("a step of 2") == 2
    assert (host.folder("a shared folder") / "crashed").exists()
    assert (run_dir / "state/journal.sqlite").exists()


def test_the_job_fails_at_once_if_the_coordinator_does(host):
    job = sbatch(host, SCRIPT, GRADNET_MIN_PEERS="many")
    assert job.wait() == 2
    assert "GRADNET_MIN_PEERS" in job.stderr
    assert "launch" not in job.stderr


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_shellcheck_finds_no_fault(script):
    result = check("shellcheck", script)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_sbatch_would_read_every_directive(script):
    """It stops looking at the first command."""
    lines = script.read_text().splitlines()
    first_command = next(i for i, line in enumerate(lines) if shlex.split(line, comments=True))
    directives = [i for i, line in enumerate(lines) if line.startswith("#SBATCH")]
    assert max(directives) < first_command
