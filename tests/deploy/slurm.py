"""Runs a batch script on this machine, with stand-ins for the commands of a Slurm node."""

import os

from tests.deploy.host import BIN

STAND_INS = {
    "hostname": "echo 127.0.0.1",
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


def sbatch(host, script, *arguments, **variables):
    tools = host.folder()
    for name, source in STAND_INS.items():
        (tools / name).write_text(f"#!/bin/bash\n{source}")
        (tools / name).chmod(0o755)
    (tools / "job").write_text(script.read_text().replace("0.0.0.0", "127.0.0.1"))
    slurm = {
        "PATH": os.pathsep.join([str(tools), str(BIN), os.defpath]),
        "SLURM_CLUSTER_NAME": "north",
        "SLURM_JOB_ID": "17",
        "SLURM_NTASKS": "2",
        "SLURMD_NODENAME": "node01",
        "TMPDIR": str(host.folder()),
    }
    words = ["bash", tools / "job", *arguments]
    return host.start(words, slurm | variables, cwd=host.folder("a shared folder"))
