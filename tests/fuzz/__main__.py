"""Runs the fuzz targets under atheris, one after another, each in a process of its own."""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from random import Random

import atheris

WORK = Path("build/fuzz")
"""Holds each target's corpus, which grows from run to run, its log, and any input that failed."""
BOUNDS = ["-rss_limit_mb=1024", "-malloc_limit_mb=512", "-timeout=10", "-max_len=16384"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default all")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--replay", type=Path, help="give this file to the targets instead")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.targets, options.seconds)
    from tests.fuzz.targets import TARGETS

    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no target {min(unknown)}; there are {', '.join(TARGETS)}")
    names = options.targets or list(TARGETS)
    if options.replay:
        for name in names:
            TARGETS[name][0](options.replay.read_bytes())
        return 0
    return max(supervise(name, options.seconds) for name in names)


def supervise(name, seconds):
    (WORK / name).mkdir(parents=True, exist_ok=True)
    log = WORK / f"{name}.log"
    with log.open("w") as file:
        command = [sys.executable, "-m", "tests.fuzz", "--worker", f"--seconds={seconds}", name]
        status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    count = re.search(r"number_of_executed_units: (\d+)", log.read_text(errors="replace"))
    verdict = f"FAILED, see {log}" if status else "ok"
    print(f"{name:10} {count[1] if count else 0:>9} executions  {verdict}", flush=True)
    return bool(status)


def work(name, seconds):
    with atheris.instrument_imports(include=["gradnet"]):
        from tests.fuzz.inputs import with_values_changed
        from tests.fuzz.targets import TARGETS

    def mutate(data, max_size, seed):
        changed = with_values_changed(data, Random(seed))
        return changed if seed % 4 and len(changed) <= max_size else atheris.Mutate(data, max_size)

    target, seeds = TARGETS[name]
    for number, data in enumerate(seeds()):
        (WORK / name / f"seed-{number}").write_bytes(data)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={WORK / name}-", "-len_control=0"]
    words = [sys.argv[0], str(WORK / name), *flags, *BOUNDS, "-print_final_stats=1"]
    atheris.Setup(words, target, custom_mutator=mutate)
    atheris.Fuzz()


sys.exit(main())
