"""Takes from this process what another system lacks. Call `imitate` before importing gradnet."""

import asyncio
import builtins
import functools
import importlib
import io
import os
import signal
import socket
import sys
import time

from tests.portability.proactor import ProactorLoop

_ONLY_ON_LINUX = {
    os: "sched_getaffinity sched_setaffinity posix_fallocate posix_fadvise fdatasync pipe2 "
    "memfd_create eventfd pidfd_open splice O_TMPFILE O_DIRECT",
    signal: "SIGPWR SIGRTMIN pidfd_send_signal sigtimedwait sigwaitinfo",
    socket: "TCP_INFO TCP_CONGESTION TCP_CORK TCP_QUICKACK TCP_USER_TIMEOUT MSG_MORE SO_PEERCRED",
}
_ONLY_ON_UNIX = {
    os: "fork register_at_fork killpg setsid getpgid getuid geteuid getgid wait uname nice "
    "sysconf fchmod chown mkfifo pread pwrite getloadavg O_DIRECTORY WNOHANG",
    signal: "SIGHUP SIGKILL SIGQUIT SIGUSR1 SIGUSR2 SIGPIPE SIGCHLD SIGSTOP SIGCONT SIGALRM "
    "SIGWINCH alarm setitimer pthread_kill pthread_sigmask siginterrupt",
    socket: "AF_UNIX SO_REUSEPORT MSG_DONTWAIT",
}
_UNIX_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty", "uvloop")
# These were built for Linux, and must load as on it.
_LIBRARIES = (
    "aiohttp.web autograd cryptography.x509 filelock numpy.random prometheus_client "
    "pydantic.fields rich.progress uuid zoneinfo"
)
_TICK = 1 / 64  # Of `time.monotonic` on Windows, before Python 3.13.


def imitate(platform):
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    _remove(_ONLY_ON_LINUX)
    os.process_cpu_count = os.cpu_count
    builtins.open = io.open = _without_proc(io.open)
    os.readlink = _without_proc(os.readlink)
    if platform == "darwin":
        import uvloop  # noqa: F401

        socket.TCP_KEEPALIVE = vars(socket).pop("TCP_KEEPIDLE")
    else:
        socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)
        _remove(_ONLY_ON_UNIX)
        sys.modules |= dict.fromkeys(_UNIX_MODULES)
        asyncio.new_event_loop = asyncio.events.new_event_loop = ProactorLoop
        fine = time.monotonic
        time.monotonic = lambda: fine() // _TICK * _TICK
    sys.platform = platform


def _remove(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            vars(module).pop(name, None)


def _without_proc(function):
    def guarded(path, *arguments, **options):
        if str(path).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(2, "No such file or directory", path)
        return function(path, *arguments, **options)

    return guarded
