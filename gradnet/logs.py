"""The log on stderr, as text or JSON lines. Nothing here runs unless someone asks for it.

gradnet's loggers have no handler of their own, not even a null one. So in a program that sets up
no logging, Python prints the warnings, such as whom a step has long waited for. The only other
line is the one in which a peer says which run it is in: see `announce`.
"""

import json
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradnet.settings.models import LogConfig

log = logging.getLogger("gradnet")

_TIMED = "%(asctime)s %(levelname)s %(message)s"
_EXTRAS = ("event", "peer", "step", "run_id")


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` each time: a progress bar replaces it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


class _Json(logging.Formatter):
    def __init__(self, node: str | None) -> None:
        super().__init__()
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "node": self._node,
            **{key: getattr(record, key, None) for key in _EXTRAS},
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({k: v for k, v in fields.items() if v is not None}, default=str)


def log_as_command(config: "LogConfig", pattern: str = _TIMED, node: str | None = None) -> None:
    """Take over the log of the whole process. Other libraries log only warnings and errors."""
    level = logging.getLevelNamesMapping()[config.log_level.upper()]
    handler = _handler(config, pattern, node)
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    log.setLevel(level)
    if config.log_format == "json":
        logging.captureWarnings(True)
        sys.excepthook = lambda kind, error, traceback: _uncaught(error)
        threading.excepthook = lambda failure: _uncaught(failure.exc_value)


def log_as_library(config: "LogConfig", node: str | None) -> None:
    """Apply only the log settings that the caller gave, and only to gradnet's own loggers."""
    asked = config.model_fields_set & {"log_level", "log_format"}
    if not asked or _ours(logging.root):
        return
    log.setLevel(config.log_level.upper())
    if "log_format" in asked or not log.hasHandlers():
        for earlier in _ours(log):
            log.removeHandler(earlier)
        log.addHandler(_handler(config, _TIMED, node))
        log.propagate = False


def announce(logger: logging.Logger, text: str, **about: object) -> None:
    """Log at INFO, yet so that it shows at Python's default level, which is WARNING.

    A level that is set on one of gradnet's loggers holds, as does one above WARNING on the root.
    """
    by_default = not (logger.level or log.level) and logger.isEnabledFor(logging.WARNING)
    if by_default or logger.isEnabledFor(logging.INFO):
        record = logger.makeRecord(
            logger.name, logging.INFO, __file__, 0, text, (), None, extra=about
        )
        if handler := logger if logger.hasHandlers() else logging.lastResort:
            handler.handle(record)


def complain(line: str) -> None:
    """Say why a command ends, whatever the level."""
    if any(isinstance(handler.formatter, _Json) for handler in _ours(logging.root)):
        log.error("%s", line)
    else:
        print(line, file=sys.stderr)


def worker_json(name: str, line: str) -> str:
    """A line from a worker's stderr, as a JSON line that names the worker."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict) and fields.keys() >= {"time", "level", "logger", "message"}:
        return json.dumps(fields | {"node": name})
    return _Json(name).format(logging.LogRecord("stderr", logging.INFO, "", 0, line, None, None))


def _handler(config: "LogConfig", pattern: str, node: str | None) -> logging.Handler:
    handler, text = _Stderr(), logging.Formatter(pattern, "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json(node) if config.log_format == "json" else text)
    return handler


def _ours(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if isinstance(handler, _Stderr)]


def _uncaught(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):  # Python doesn't report that one either.
        log.critical("uncaught %r", error, exc_info=error)
