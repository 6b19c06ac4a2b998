"""A small program between launch and one worker, which ensures that no process is left behind.

Its stdin is a pipe from launch: one line with the command as JSON, then one byte for each signal to
pass on. The pipe closes however launch ends, even by SIGKILL, and the reaper then kills the worker.
When the worker ends, the reaper kills its descendants and exits as the worker did.

It is run as a script and imports only the standard library, so it costs a few megabytes.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 126
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda option, value: 0


def main() -> int:
    # A scheduler may signal every process of a job. Survive that, so that the worker can clean up.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        if signal.getsignal(number := signal.Signals[name]) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # Not SIG_IGN, which the worker would inherit.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's actors block SIGINT.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphaned descendants become this process's children.
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        command = json.loads(pipe.readline())
    try:
        worker = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"can't run {command[0]}: {str(error.strerror).lower()}", file=sys.stderr)
        return _CANNOT_RUN
    threading.Thread(target=_forward_signals, args=[worker.pid], daemon=True).start()
    while (ended := os.wait())[0] != worker.pid:
        pass
    worker.returncode = os.waitstatus_to_exitcode(ended[1])
    _signal_group(worker.pid, signal.SIGKILL)
    _kill_orphans()
    if worker.returncode < 0:
        _die_by(-worker.returncode)
    return worker.returncode


def _forward_signals(group: int) -> None:
    while byte := os.read(0, 1):
        _signal_group(group, byte[0])
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _kill_orphans() -> None:
    """Repeat until none is left, since the children of a killed orphan become orphans in turn."""
    unkillable: set[int] = set()
    while orphans := _children() - unkillable:
        for pid in orphans:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                unkillable.add(pid)
            else:
                os.waitpid(pid, 0)


def _children() -> set[int]:
    found = set()
    for process in Path("/proc").glob("[0-9]*") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError, IndexError):  # Processes come and go.
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.add(int(process.name))
    return found


def _die_by(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Don't overwrite the worker's core file.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


if __name__ == "__main__":
    sys.exit(main())
