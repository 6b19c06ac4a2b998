import re
import signal

import psutil


def test_the_demos_killed_worker_comes_back_and_all_reach_96_percent(command, dead_url, tmp_path):
    # Settings meant for the user's own runs must not reach the demo, but the token's folder must.
    settings = {"GRADNET_COORDINATOR": dead_url, "GRADNET_EPOCHS": "1"}
    demo = command("demo", env=settings | {"GRADNET_HOME": str(tmp_path / "home")})
    assert (demo.wait(), demo.stderr) == (0, "")
    before, after = demo.stdout.split("Killing worker-3")
    assert "CC BY 4.0" in before
    assert re.search(r"step \d+, .* loss [\d.]+, 4 workers", before)
    assert "worker-3 has the group's state" in after
    assert re.search(r"participating peers +4", after)
    assert re.search(r"lost peers +1", after)
    hashes = dict(re.findall(r"(worker-\d): model hash (\w+)", after))
    assert hashes.keys() == {"worker-1", "worker-2", "worker-3", "worker-4"}
    assert len(set(hashes.values())) == 1
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", after)[1]) >= 96


def test_ctrl_c_ends_the_demo_and_its_workers(command):
    demo = command("demo")
    demo.expect(r"step \d+, epoch")
    family = psutil.Process(demo.pid).children(recursive=True)
    demo.signal(signal.SIGINT)
    assert (demo.wait(), demo.stderr) == (130, "")
    assert len(family) >= 4
    assert not any(process.is_running() for process in family)
