"""Whether a peer is to write what its script saves."""

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from gradnet.accelerate.late_peer import Lateness
from gradnet.frameworks.loop import GroupLoop
from gradnet.frameworks.saving import Saves

log = logging.getLogger("gradnet.torch")


class Writer:
    def __init__(self, loop: GroupLoop, lateness: Lateness) -> None:
        self._loop, self._lateness, self._saves = loop, lateness, Saves(loop)

    @property
    def is_writing(self) -> bool:
        return self._saves.is_writing

    def writing(
        self, folder: Any, name: str, is_file: bool = False
    ) -> contextlib.AbstractContextManager[bool]:
        """`name` is a file in `folder`, or else tells apart the saves that fill the folder."""
        if not self.is_writing and (
            self._lateness.is_skipping or self._would_overwrite(folder, name, is_file)
        ):
            return contextlib.nullcontext(False)
        return self._saves.writing(folder, name)

    def _would_overwrite(self, folder: Any, name: str, is_file: bool) -> bool:
        """Whether a late peer's script names a save by its own count, which others had earlier."""
        path = Path(os.path.abspath(folder), name if is_file else "")
        unseen = self._lateness.unseen_steps
        own = self._loop.progress.step - unseen
        is_named = unseen > 0 and own in map(int, re.findall(r"\d+", path.name))
        if clashes := is_named and self._saves.step_of(folder, name) == own:
            log.warning(
                "%s holds step %d, and is left as it is. This peer came late, so name checkpoints "
                "by accelerator.global_step",
                *(path, own),
            )
        return clashes


def last_number(project_dir: Any) -> int | None:
    """Of the checkpoints that accelerate has named automatically."""
    names = (path.name for path in Path(project_dir).glob("checkpoints/*"))
    matches = (re.fullmatch(r"checkpoint_(\d+)", name) for name in names)
    return max((int(match[1]) for match in matches if match), default=None)
