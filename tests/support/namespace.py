"""A network namespace that has nothing but loopback, for programs with fixed or public ports."""

import subprocess

from tests.support.processes import Process, program, skip_for_want_of


class Namespace:
    def __init__(self, switch=None):
        """With a `switch`, which is another namespace, `switch.plug_in` can connect it later."""
        unshare = [program("unshare"), "--map-root-user", "--net"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            skip_for_want_of("namespaces")
        hold = f"{program('ip')} link set lo up && echo ready && read line"
        if switch:
            self._holder = switch.run(program("unshare"), "--net", "sh", "-c", hold)
        else:
            self._holder = Process([*unshare, "sh", "-c", hold])
        self._holder.expect("ready")

    def run(self, *words, env=None, cwd=None):
        enter = [program("nsenter"), "-t", self._holder.pid, "-U", "-n", "--preserve-credentials"]
        return Process([*enter, *words], env=env, cwd=cwd)

    def add_address(self, address, interface="eth0"):
        """Give it an interface that is not loopback. It leads nowhere."""
        for words in (
            f"link add {interface} type veth peer name {interface}-end",
            f"address add {address}/24 dev {interface}",
            f"link set {interface} up",
            f"link set {interface}-end up",
        ):
            self.ip(words)

    def plug_in(self, host, address):
        """Connect `host` to this namespace's bridge, `br0`, by a link of its own."""
        pid = host._holder.pid
        self.ip(f"link add p{pid} type veth peer name eth0 netns {pid}")
        self.ip(f"link set p{pid} master br0 up")
        host.ip(f"address add {address}/24 dev eth0")
        host.ip("link set eth0 up")

    def ip(self, words):
        process = self.run(program("ip"), *words.split())
        assert process.wait() == 0, process.output
        process.stop()

    def stop(self):
        self._holder.stop()
