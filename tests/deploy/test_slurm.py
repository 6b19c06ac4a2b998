"""deploy/slurm/gradnet.sbatch, with stand-ins for srun and scontrol."""

import os
import re
import shlex
import signal

import psutil
import pytest

from tests.deploy.host import BIN, ROOT, check, hashes
from tests.support import http
from tests.support.waiting import until

SCRIPT = ROOT / "deploy/slurm/gradnet.sbatch"
STAND_INS = {
    "scontrol": """
        [[ $* == "show node node01" ]] || exit 1
        echo "NodeName=node01 Arch=x86_64"
        echo "   NodeAddr=127.0.0.1 NodeHostName=node01 Version=24.05"
    """,
    # Like the real one, it ends with the highest status of its tasks.
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        for ((i = 0; i < SLURM_NTASKS; i++)); do SLURM_PROCID=$i "$@" & tasks+=($!); done
        worst=0
        for task in "${tasks[@]}"; do
            wait "$task"
            status=$?
            ((status > worst)) && worst=$status
        done
        exit $worst
    """,
}


def sbatch(host, *arguments, **variables):
    tools = host.folder()
    for name, source in STAND_INS.items():
        (tools / name).write_text(f"#!/bin/bash\n{source}")
        (tools / name).chmod(0o755)
    (tools / "job").write_text(SCRIPT.read_text().replace("0.0.0.0", "127.0.0.1"))
    variables |= {
        "PATH": os.pathsep.join([str(tools), str(BIN), os.defpath]),
        "SLURM_JOB_ID": "17",
        "SLURM_NTASKS": "2",
        "SLURMD_NODENAME": "node01",
        "TMPDIR": str(host.folder()),
    }
    words = ["bash", tools / "job", *arguments]
    return host.start(words, variables, cwd=host.folder("a shared folder"))


def children(job, word):
    return [p for p in psutil.Process(job.pid).children() if word in p.cmdline()]


@pytest.mark.slow
def test_a_job_that_reaches_its_time_limit_resumes(host):
    job = sbatch(host, "--epochs", "100000")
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
    job = sbatch(host, "--epochs", str(saved // 20 + 10))  # An epoch has over 20 steps.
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
    job = sbatch(host, "--", "python", "-c", source, RUN_DIR=str(run_dir), **variables)
    assert job.wait() == 0, job.output
    assert job.stdout.count("a step of 2") == 2
    assert (host.folder("a shared folder") / "crashed").exists()
    assert (run_dir / "state/journal.sqlite").exists()


def test_the_job_fails_at_once_if_the_coordinator_does(host):
    job = sbatch(host, GRADNET_MIN_PEERS="many")
    assert job.wait() == 2
    assert "GRADNET_MIN_PEERS" in job.stderr
    assert "launch" not in job.stderr


def test_shellcheck_finds_no_fault():
    result = check("shellcheck", SCRIPT)
    assert result.returncode == 0, result.stdout


def test_sbatch_would_read_every_directive():
    """It stops looking at the first command."""
    lines = SCRIPT.read_text().splitlines()
    first_command = next(i for i, line in enumerate(lines) if shlex.split(line, comments=True))
    directives = [i for i, line in enumerate(lines) if line.startswith("#SBATCH")]
    assert max(directives) < first_command
