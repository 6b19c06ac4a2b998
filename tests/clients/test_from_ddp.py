"""Runs both sides of the diff in docs/from-ddp.md, and the new side of that in docs/sites.md."""

import re
import socket
import sys

import pytest

from tests.clients.support import HANG, finish
from tests.sites.ranks import Torchrun
from tests.support.pages import sample
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(HANG)


def side(sign, path, page="from-ddp"):
    diff = sample(page, "init_process_group").text
    lines = [line[1:] for line in diff.splitlines() if line[:1] in ("", " ", sign)]
    path.write_text("\n".join(lines))
    return path


def accuracies(process):
    return [float(x) for x in re.findall(r"accuracy ([\d.]+)%", finish(process).stdout)]


def test_the_script_learns_under_torchrun(stopped_later, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    words = [sys.executable, "-m", "torch.distributed.run", *flags, side("-", tmp_path / "a.py")]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    first, second = accuracies(stopped_later(Process(words, env=loopback)))
    assert first == second >= 90


def test_the_changed_script_learns_under_launch(command, tmp_path):
    process = command("launch", "-n", 2, "--", sys.executable, side("+", tmp_path / "b.py"))
    first, second = accuracies(process)
    assert first == second >= 90


def test_the_sites_script_learns_as_one_peer(coordinator, stopped_later, tmp_path):
    hub, script = coordinator(), side("+", tmp_path / "c.py", "sites")
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    words = [sys.executable, "-m", "torch.distributed.run", *flags, script]
    site = stopped_later(Torchrun(words, {"GRADNET_COORDINATOR": hub.url}))
    assert re.findall(r"loss ([\d.]+)", finish(site).stdout) == ["0.000"] * 2
    assert [peer["ranks"] for peer in hub.get("/peers")] == [2]
