"""Real proxies on loopback: nginx with the configuration from the docs, and tinyproxy."""

import socket

from tests.support.pages import sample
from tests.support.processes import Process, program
from tests.support.waiting import until

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class _Proxy(Process):
    """`configure(port)` writes its configuration, and gives its arguments."""

    def __init__(self, name, configure):
        path = program(name)
        with socket.socket() as reserved:  # Only a server that reuses addresses can take the port.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{(port := reserved.getsockname()[1])}"
            super().__init__([path, *configure(port)])
            until(lambda: self._listens(port))

    def _listens(self, port):
        assert self.popen.poll() is None, self.output
        with socket.socket() as sock:
            return not sock.connect_ex(("127.0.0.1", port))


class Nginx(_Proxy):
    """`idle` is its limit on silence, in seconds."""

    def __init__(self, directory, upstream, identity, idle=60):
        def configure(port):
            site = sample("machines", "proxy_pass").text
            for example, ours in {
                "listen 443": f"listen 127.0.0.1:{port}",
                "/etc/ssl/example.org.pem": identity["tls_cert"],
                "/etc/ssl/example.org.key": identity["tls_key"],
                "http://127.0.0.1:7700": upstream,
            }.items():
                assert example in site
                site = site.replace(example, str(ours))
            around = [f"{kind}_temp_path {directory / kind};" for kind in _TEMPORARY]
            for limit in ("proxy_read", "proxy_send", "client_body", "send", "keepalive"):
                around.append(f"{limit}_timeout {round(idle * 1000)}ms;")
            (directory / "nginx.conf").write_text(
                f"daemon off; master_process off; pid {directory}/pid; error_log stderr info;\n"
                f"events {{}} http {{ access_log off; {' '.join(around)}\n{site}}}"
            )
            return ["-p", directory, "-c", directory / "nginx.conf"]

        super().__init__("nginx", configure)
        self.url = f"https://{self.address}/gradnet"


class Tinyproxy(_Proxy):
    """It logs each request to its output."""

    def __init__(self, directory, *lines):
        def configure(port):
            own = [f"Port {port}", "Listen 127.0.0.1", "MaxClients 100", "LogLevel Connect"]
            (directory / "tinyproxy.conf").write_text("\n".join([*own, "Timeout 60", *lines, ""]))
            return ["-d", "-c", directory / "tinyproxy.conf"]

        super().__init__("tinyproxy", configure)
        self.url = f"http://{self.address}"
