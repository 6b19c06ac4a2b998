"""How launch passes on what its workers print."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator

from gradnet.cli.progress import ProgressDisplay, fraction_in
from gradnet.logs import worker_json
from gradnet.settings.models import LogConfig


class WorkerOutput:
    """An `OnLine` that prefixes each line with its worker's name, and keeps it on its stream."""

    def __init__(self, config: LogConfig) -> None:
        self._bar: ProgressDisplay | None = None
        self._json = config.log_format == "json"
        self._logged: set[str] = set()

    def use_bar(self, bar: ProgressDisplay) -> None:
        """Show all workers' progress in this one bar, and their other lines above it."""
        self._bar = bar

    @contextlib.contextmanager
    def dropping_repeats(self, logger: logging.Logger) -> Iterator[None]:
        """Remember what `logger` logs in this block, and drop workers' lines that repeat it."""

        def note(record: logging.LogRecord) -> bool:
            self._logged.add(record.getMessage())
            return True

        logger.addFilter(note)
        try:
            yield
        finally:
            logger.removeFilter(note)

    def __call__(self, name: str, line: str, is_stderr: bool) -> None:
        if is_stderr and any(line.endswith(m) or json.dumps(m) in line for m in self._logged):
            return
        stream = sys.stderr if is_stderr else sys.stdout
        text = worker_json(name, line) if is_stderr and self._json else f"[{name}] {line}"
        if not self._bar:
            stream.buffer.write(f"{text}\n".encode(stream.encoding, errors="replace"))
            stream.buffer.flush()
        elif (fraction := fraction_in(line)) is not None:
            self._bar.update(fraction, line)
        else:
            print(text, file=stream, flush=True)
