"""A peer that comes late, while its script counts epochs and steps from 0."""

import copy
import logging
import os
import re
from typing import Any

from gradnet.errors import ConfigError
from gradnet.frameworks.loop import GroupLoop
from gradnet.torch.hyper import Hyper, hyper_of, set_hyper

log = logging.getLogger("gradnet.torch")

_MAX_PASSES_AFTER_THE_END = 1000


class Lateness:
    def __init__(self, loop: GroupLoop) -> None:
        self.passes = 0
        """The epochs that the script's loop has been through."""
        self.unseen_steps = 0
        """The run's steps for which the script's loop has made no iteration."""
        self.is_skipping = False
        """The script is in an epoch that the run had completed. Nothing that it does may count."""
        self._loop = loop
        self._kept: tuple[list[tuple[Any, Any]], Hyper] | None = None

    def skips_pass(self, stateful: list[Any]) -> bool:
        """Call it as a pass begins. What skipped epochs have done to `stateful` is undone."""
        loop, optimizer = self._loop, self._loop.group.wrapper
        self.is_skipping = self.passes < loop.progress.epoch
        if self.is_skipping and not self._kept:
            states = [(each, copy.deepcopy(each.state_dict())) for each in stateful]
            self._kept = states, hyper_of(optimizer)
        elif self._kept and not self.is_skipping:
            (states, settings), self._kept = self._kept, None
            for each, state in states:
                each.load_state_dict(state)
            set_hyper(optimizer, settings)
        if not (self.is_skipping or loop.finished):
            return False
        self.passes += 1
        if self.passes > loop.progress.epoch + _MAX_PASSES_AFTER_THE_END:
            raise ConfigError(
                "the run has ended, but this peer's loop goes on, as it has counted fewer steps "
                "than the peers that began. Count by accelerator.global_step"
            )
        return True

    def run_has_ended(self) -> bool:
        """Call it before each step. This peer must not train on when the others have stopped."""
        group, loop = self._loop.group, self._loop
        if self.unseen_steps and not (loop.finished or group.diloco):
            topics = {""}
            while topics - {"late", "finished"}:  # The others evaluate, and may stop after that.
                topics = {post.topic for post in group.post("late", None).values()}
            loop.finished = "finished" in topics
        return loop.finished

    def announce_end(self) -> None:
        if not self.unseen_steps:
            self._loop.group.post("finished", None)

    def would_overwrite(self, path: str, written_at: int | None) -> bool:
        """Whether the script has named a save by its own count, as the others did at that step."""
        own = self._loop.progress.step - self.unseen_steps
        named = own in map(int, re.findall(r"\d+", os.path.basename(os.path.abspath(path))))
        if clashes := bool(self.unseen_steps) and named and written_at == own:
            log.warning(
                "%s holds step %d, and is left as it is. This peer came late, so name checkpoints "
                "by accelerator.global_step",
                *(path, own),
            )
        return clashes
