"""The user's folder (`GRADNET_HOME`), through which their local programs recognise each other.

It holds the local token, which lets a user's programs join that user's coordinators on loopback,
and a locked file for each loopback address at which one of those coordinators is listening now.
Other users can neither read the token nor forge such a file.
"""

import contextlib
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gradnet.errors import ConfigError, check_version
from gradnet.settings.values import Address
from gradnet.transport.sockets import machine_id

HOME_VARIABLE = "GRADNET_HOME"
_VERSION = 1


def home() -> Path:
    """The first folder to which this user, and nobody else, can write. It is made if need be."""
    candidates = _candidates()
    for folder in candidates:
        with contextlib.suppress(OSError):
            make_private_folder(folder)
            if os.access(folder, os.W_OK) and _is_private(folder):
                return folder
    raise ConfigError(
        f"can't keep a token in {' or '.join(map(str, candidates))}; set {HOME_VARIABLE} to a "
        "folder that only you can write to, or give a token with GRADNET_TOKEN"
    )


def local_token() -> str:
    return token_at(home() / "local-token.json", replace=False)


def token_at(path: Path, replace: bool = True) -> str:
    """Read a token, making it if need be. Without `replace`, racing processes agree on one."""
    if not path.exists():
        write_record(path, "token", new_token(), replace)
    return read_record(path, "token")


def new_token() -> str:
    return secrets.token_hex(16)


def write_record(path: Path, key: str, value: str, replace: bool = True) -> None:
    write_private(path, json.dumps({"version": _VERSION, key: value}).encode() + b"\n", replace)


def read_record(path: Path, key: str) -> str:
    try:
        record = json.loads(path.read_bytes())
        version, value = record["version"], record.get(key)
    except OSError as error:
        raise ConfigError(f"can't read {path}: {str(error.strerror).lower()}") from None
    except (ValueError, KeyError, TypeError):
        version, value = _VERSION, None
    check_version(str(path), version, _VERSION, ConfigError)
    if not (isinstance(value, str) and value):
        raise ConfigError(f"{path} is damaged; restore it, or delete it to get a new {key}")
    return value


def make_private_folder(folder: Path) -> None:
    """`Path.mkdir` would make the missing parents with the umask's mode."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


def write_private(path: Path, content: bytes, replace: bool = True) -> None:
    """Write the whole file or nothing, so that only its owner can read it."""
    try:
        make_private_folder(path.parent)
        descriptor, name = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            with contextlib.suppress(FileExistsError):
                (os.replace if replace else os.link)(name, path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"can't write {path}: {str(error.strerror).lower()}") from None


@contextlib.contextmanager
def listening_at(address: Address) -> Iterator[None]:
    """Tell this user's programs that the address is theirs. Enter it only while holding the port.

    The system drops the lock when the process dies. Where the file can't be made or locked, the
    programs use TLS, as they do with any address that is not known to be theirs.
    """
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError, ConfigError):
                make_private_folder((path := _lock_of(address)).parent)
                descriptor, name = tempfile.mkstemp(dir=path.parent)
                held.callback(os.close, descriptor)
                held.callback(Path(name).unlink, missing_ok=True)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                os.replace(name, path)
                held.callback(path.unlink, missing_ok=True)
        yield


def is_own(address: Address) -> bool:
    """Whether a coordinator of this user is listening at that loopback address."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError, ConfigError), _lock_of(address).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _lock_of(address: Address) -> Path:
    """The name has the machine's id, as several machines or namespaces may share the folder."""
    return home() / "listening" / f"{machine_id()}-{address}"


def _candidates() -> list[Path]:
    if named := os.environ.get(HOME_VARIABLE):
        return [Path(os.path.expanduser(named)).absolute()]
    state = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_STATE_HOME")
    folders = [Path(state or os.path.expanduser("~/.local/state"), "gradnet")]
    if sys.platform != "win32":  # For containers, whose home is often missing or read-only.
        folders.append(Path(os.environ.get("TMPDIR") or "/tmp", f"gradnet-{os.getuid()}"))
    return [folder for folder in folders if folder.is_absolute()]


def _is_private(folder: Path) -> bool:
    """In /tmp, another user may have made the folder first, or a symlink with its name."""
    if sys.platform == "win32":
        return True
    found = folder.stat()
    return folder.lstat().st_uid == found.st_uid == os.getuid() and not found.st_mode & 0o022
