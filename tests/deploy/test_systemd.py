"""The units in deploy/systemd."""

import re
import shlex
import signal
from collections import defaultdict

import pytest

from tests.deploy.host import ALL_THREE, BIN, ROOT, TOKEN, TOKENS, check, hashes, one_hash
from tests.support.waiting import until

COORDINATOR, WORKER = "gradnet-coordinator.service", "gradnet-worker@.service"
INSTALLED = {"/opt/gradnet/bin": BIN}


class Unit:
    def __init__(self, host, name, environment_file):
        self.host = host
        self.environment_file = environment_file
        self.words = defaultdict(list)
        text = (ROOT / "deploy/systemd" / name).read_text()
        for key, value in re.findall(r"^(\w+)=(.*)", text, re.MULTILINE):
            self.words[key] += shlex.split(value)

    def start(self):
        variables = dict(word.split("=", 1) for word in self.words["Environment"])
        # Under DynamicUser, this is the one lasting place that it may write to.
        (state,) = self.words["StateDirectory"]
        paths = INSTALLED | {f"%S/{state}": self.host.folder(state), "/tmp": self.host.folder()}
        return self.host.start(self.words["ExecStart"], variables | self.environment_file, paths)

    def restarts_after(self, process):
        assert self.words["Restart"] == ["on-failure"]
        final = ["0", *self.words["SuccessExitStatus"], *self.words["RestartPreventExitStatus"]]
        return str(process.wait()) not in final


def test_systemd_finds_no_fault(host):
    folder = host.folder()
    for name in (COORDINATOR, WORKER):
        text = (ROOT / "deploy/systemd" / name).read_text()
        (folder / name).write_text(host.local(text, INSTALLED))
    units = [folder / COORDINATOR, folder / WORKER.replace("@", "@1")]
    result = check("systemd-analyze", "verify", "--man=no", *units, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "gradnet" not in result.stderr  # An unknown key or a bad value only gets a warning.


@pytest.mark.slow
def test_workers_train_over_tls_through_a_stop_and_a_crash(host):
    coordinator_unit = Unit(host, COORDINATOR, TOKENS | ALL_THREE)
    coordinator = coordinator_unit.start()
    url = coordinator.expect(r"listening on (https:\S+)")[1]
    variables = {"GRADNET_COORDINATOR": "https://127.0.0.1:7700", "GRADNET_TOKEN": TOKEN}
    worker_unit = Unit(host, WORKER, variables | ALL_THREE)
    stopped, *workers = (worker_unit.start() for _ in range(3))
    run = host.in_mid_run(url)["run_id"]

    stopped.signal(signal.SIGTERM)
    assert str(stopped.wait()) in worker_unit.words["SuccessExitStatus"]
    until(lambda: host.stats(url)["state"] == "paused")
    coordinator.signal(signal.SIGKILL)
    assert coordinator_unit.restarts_after(coordinator)
    coordinator = coordinator_unit.start()
    model = one_hash([*workers, worker_unit.start()])
    assert host.stats(url)["run_id"] == run

    coordinator.signal(signal.SIGTERM)
    assert not coordinator_unit.restarts_after(coordinator)
    after_a_reboot = worker_unit.start()
    assert (after_a_reboot.wait(), hashes(after_a_reboot)) == (0, [model])


@pytest.mark.parametrize(
    ("name", "variable"), [(COORDINATOR, "GRADNET_MIN_PEERS"), (WORKER, "GRADNET_EPOCHS")]
)
def test_a_mistake_is_not_restarted(host, name, variable):
    unit = Unit(host, name, TOKENS | {"GRADNET_COORDINATOR": "127.0.0.1:7700", variable: "many"})
    process = unit.start()
    assert not unit.restarts_after(process)
    assert variable in process.stderr
