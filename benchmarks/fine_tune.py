"""Runs examples/pytorch/lora_chat.py as it is: alone, and on three unequal peers."""

import argparse
import contextlib
import importlib
import inspect
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import size
from benchmarks.groups import Process, coordinator
from benchmarks.network import LOOPBACK, Host, shaped_hosts

_MODULES = (
    *("builtins", "math", "os", "shutil", "statistics", "itertools", "operator", "time", "codecs"),
    *("inspect", "tempfile", "textwrap", "base64", "heapq", "functools", "locale", "socket"),
)
_CONVERSATIONS = 284  # A tenth is held out, which leaves 16 steps of 16.
_PEERS = ((8, 0), (4, 1), (4, 1))
"""Each one's batch size and core. Two share a core, and so have half the speed of the first."""
_ROUND_TRIP = 0.04


class Row(NamedTuple):
    megabits: int
    """0 for one process."""
    script_flags: tuple[str, ...] = ()
    coordinator_flags: tuple[str, ...] = ()


ROWS = {
    "alone": Row(0),
    "100m": Row(100),
    "10m": Row(10),
    "10m-int8": Row(10, coordinator_flags=("--compression=int8",)),
    "10m-diloco": Row(10, ("--local-steps=4",)),
}


def conversations() -> Iterator[dict[str, object]]:
    """Asks what a function of Python's standard library does. Its docstring answers."""
    for name in _MODULES:
        for member, function in inspect.getmembers(
            importlib.import_module(name), inspect.isroutine
        ):
            answer = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not member.startswith("_") and 20 < len(answer) < 160 and answer.endswith("."):
                question = {"role": "user", "content": f"What does {name}.{member} do?"}
                yield {"messages": [question, {"role": "assistant", "content": answer}]}


def run(row: Row, chats: Path, out: Path) -> str:
    with contextlib.ExitStack() as stack:

        def start(host: Host, batch_size: int, cores: str, number: int) -> Process:
            host = host._replace(prefix=("taskset", "--cpu-list", cores, *host.prefix))
            flags = f"--batch-size={batch_size}", f"--out={out}/{number}", *row.script_flags
            return stack.enter_context(Process(host, "examples.pytorch.lora_chat", chats, *flags))

        cores = sorted(os.sched_getaffinity(0))
        if not row.megabits:
            return _outcome([start(LOOPBACK, sum(n for n, _ in _PEERS), str(cores[0]), 0)])
        hub, *hosts = stack.enter_context(shaped_hosts([row.megabits] * 4, _ROUND_TRIP))
        invitation = stack.enter_context(
            coordinator(hub, "--start-peers=3", *row.coordinator_flags)
        ).url
        peers = []
        for number, (host, (batch_size, core)) in enumerate(zip(hosts, _PEERS, strict=True)):
            offline = host._replace(variables=(("HF_HUB_OFFLINE", "1"),))
            joining = offline.with_settings(coordinator=invitation)
            peers.append(start(joining, batch_size, str(cores[core]), number))
        outcome = _outcome(peers)
        adapters = {(out / str(n) / "adapter_model.safetensors").read_bytes() for n in range(3)}
        assert len(adapters) == 1, "the peers' adapters differ"
        return f"{outcome}; a peer sent {size(sum(map(_bytes_sent, hosts)) // len(hosts))}"


def _outcome(processes: list[Process]) -> str:
    """That of the peer which began last, and so waited least for the others."""
    found = []
    for process in processes:
        while not (match := re.search(r"step (\d+) after (\d+) s: (.*)", process.line())):
            pass
        found.append((int(match[2]), f"{match[1]} steps in {match[2]} s, {match[3]}"))
    return min(found)[1]


def _bytes_sent(host: Host) -> int:
    words = [*host.prefix, "cat", f"/sys/class/net/{host.interface}/statistics/tx_bytes"]
    return int(subprocess.run(words, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; `alone` fetches the model")
    with tempfile.TemporaryDirectory() as folder:
        chats = Path(folder, "chats.jsonl")
        lines = [json.dumps(each) for each in conversations()][:_CONVERSATIONS]
        chats.write_text("\n".join(lines))
        for name in parser.parse_args().rows or ROWS:
            print(f"{name}: {run(ROWS[name], chats, Path(folder, name))}", flush=True)


if __name__ == "__main__":
    main()
