"""How launch passes on what its workers print."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator

from gradnet.cli.progress import ProgressDisplay, fraction_in
from gradnet.logs import worker_json
from gradnet.settings.models import LogConfig


class Output:
    """An `OnLine`. Each line gets its worker's name, and stays on its stream."""

    def __init__(self, config: LogConfig) -> None:
        self.bar: ProgressDisplay | None = None
        """If set, all workers' progress goes into it, and their other lines above it."""
        self._json = config.log_format == "json"
        self._said: set[str] = set()

    @contextlib.contextmanager
    def said_for_all(self, logger: logging.Logger) -> Iterator[None]:
        """What launch itself logs there in this block is dropped when workers repeat it."""

        def note(record: logging.LogRecord) -> bool:
            self._said.add(record.getMessage())
            return True

        logger.addFilter(note)
        try:
            yield
        finally:
            logger.removeFilter(note)

    def __call__(self, name: str, line: str, is_stderr: bool) -> None:
        if is_stderr and any(line.endswith(m) or json.dumps(m) in line for m in self._said):
            return
        stream = sys.stderr if is_stderr else sys.stdout
        text = worker_json(name, line) if is_stderr and self._json else f"[{name}] {line}"
        if not self.bar:
            stream.buffer.write(f"{text}\n".encode(stream.encoding, errors="replace"))
            stream.buffer.flush()
        elif (fraction := fraction_in(line)) is not None:
            self.bar.update(fraction, line)
        else:
            print(text, file=stream, flush=True)
