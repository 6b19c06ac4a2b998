"""A real Ray cluster on this machine, in a network namespace that has nothing but loopback.

Ray's processes listen on every interface, and look for the machine's public address.
"""

import contextlib
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.namespace import Namespace
from tests.support.processes import GRADNET

HEAD, OTHER = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A lost node is noticed in seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]


class Cluster:
    def __init__(self):
        self._namespace = Namespace()
        self.directory = Path(tempfile.mkdtemp(prefix="ray"))  # Short, for the sockets' paths.
        own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._variables = QUIET | own | {"RAY_TMPDIR": str(self.directory)}
        self._nodes = {}

    def run(self, *words, env=None, cwd=None):
        """Start a program that can reach the cluster."""
        return self._namespace.run(*words, env=self._variables | (env or {}), cwd=cwd)

    def launch(self, *words, address=ADDRESS, **options):
        return self.run(
            *GRADNET, "launch", "--ray", address, "--connect-timeout=60", *words, **options
        )

    def add(self, host, *flags, env=None):
        role = [f"--address={ADDRESS}"]
        if host == HEAD:
            role = ["--head", "--port=6379", "--include-dashboard=false"]
        first_port = 10_000 + 1000 * len(self._nodes)
        node = self._nodes[host] = self.run(
            *_RAY,
            "start",
            "--block",
            "--disable-usage-stats",
            f"--node-ip-address={host}",
            f"--object-store-memory={80 * 2**20}",
            f"--min-worker-port={first_port + 100}",
            f"--max-worker-port={first_port + 999}",
            "--dashboard-agent-listen-port=0",
            *role,
            *flags,
            env={"NODE": host} | (env or {}),
        )
        node.expect("Ray runtime started")

    def processes(self, host):
        if (node := self._nodes[host]).popen.poll() is not None:
            return []
        return psutil.Process(node.pid).children(recursive=True)

    def remove(self, host):
        """Kill the node as a power cut would, so that no process can close a connection first."""
        if self._nodes[host].popen.poll() is None:
            doomed = [psutil.Process(self._nodes[host].pid), *self.processes(host)]
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in doomed:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        act(process)
        self._nodes[host].stop()

    def stop(self):
        for host in reversed(self._nodes):
            self.remove(host)
        self._namespace.stop()
        shutil.rmtree(self.directory, ignore_errors=True)
