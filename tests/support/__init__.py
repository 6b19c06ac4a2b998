"""What several test modules share."""

import atexit
import os
import shutil
import tempfile

_PREFIX = "gradnet-tests-"


def use_temporary_user_folder():
    """Have this process and its children keep their tokens out of the real user's folder."""
    folder, pid = tempfile.mkdtemp(prefix=_PREFIX), os.getpid()
    os.environ["XDG_STATE_HOME"] = os.environ["LOCALAPPDATA"] = folder
    os.environ.pop("GRADNET_HOME", None)
    atexit.register(lambda: pid == os.getpid() and shutil.rmtree(folder, ignore_errors=True))


# Some test modules also run as programs, without conftest.py. A test's child keeps its folder.
if _PREFIX not in os.environ.get("XDG_STATE_HOME", "") and "GRADNET_HOME" not in os.environ:
    use_temporary_user_folder()
