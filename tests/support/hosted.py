"""A coordinator on a thread of the test's process: real sockets, and no time to start."""

from gradnet.coordinator.daemon import Coordinator
from gradnet.peer.thread import LoopThread
from gradnet.settings.models import CoordinatorConfig
from tests.support import http


class Hosted:
    """Keywords are the coordinator's settings."""

    def __init__(self, listen="127.0.0.1:0", **settings):
        self.token = settings.get("token")
        self._coordinator = Coordinator(CoordinatorConfig(listen=listen, **settings))
        self._thread = LoopThread()
        self._thread.call(self._coordinator.__aenter__())
        self.server = self._coordinator.server
        self.url = self.server.url

    def get(self, path):
        return http.get(self.url + path, self.token)

    def stats(self):
        return self.get("/stats")

    def stop(self):
        if coordinator := self._coordinator:
            self._coordinator = None
            try:
                self._thread.call(coordinator.__aexit__(None, None, None))
            finally:
                self._thread.stop()
