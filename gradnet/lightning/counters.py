"""Keeps the counters of Lightning's loops at the run's.

Lightning ends epochs, validates, logs and stops by these, and has no hook for setting them. So this
module is the one that knows its loops from inside.
"""

import math
import sys
from typing import Any

from gradnet.frameworks.loop import GroupLoop
from gradnet.frameworks.progress import Estimate


class Counters:
    def __init__(self, trainer: Any, loop: GroupLoop) -> None:
        self._trainer, self._loop = trainer, loop
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._batches = self._epoch.batch_progress
        self._began_at = 0  # The step at which the epoch of the loop's batch began.
        self._validation_due = False

    @property
    def automatic(self) -> bool:
        """Else the script accumulates by a rule of its own, so its `batch_idx` is left alone."""
        return bool(self._trainer.lightning_module.automatic_optimization)

    def begin(self, estimate: Estimate | None) -> None:
        """Begin the run's epoch afresh. The leases tell what is left of it."""
        for each in (self._fit, self._epoch, self._epoch.val_loop):
            each.on_iteration_done()
        self._batches.is_last_batch = False
        self._set_epoch(self._loop.progress.epoch, begun=False)
        self._set_step(self._loop.progress.step)
        self._trainer.should_stop |= self._loop.finished
        self._decide_what_ends_epochs(estimate)
        self._fit.max_batches = self._in_batches(estimate.steps_per_epoch) if estimate else math.inf

    def before_batch(self, first: bool, last: bool) -> None:
        """`first` and `last` tell its place among the batches of its step."""
        progress, current = self._loop.progress, self._batches.current
        self._fit._data_fetcher.length = None  # Else it would end the epoch by its own count.
        self._set_epoch(progress.epoch, begun=True)
        self._began_at = progress.epoch_began_at
        done = self._in_batches(progress.step - self._began_at)
        if self.automatic and (first or last):
            ready = done + self._in_batches(1) - 1 if last else done
            current.ready = current.started = current.processed = current.completed = ready
        self._fit.max_batches = max(self._fit.max_batches, current.ready + 2)

    def after_step(self, estimate: Estimate | None) -> None:
        trainer, loop, progress = self._trainer, self._loop, self._loop.progress
        steps = (progress.step - progress.epoch_began_at) // loop.turns
        if not loop.outcome.ends_epoch and self._in_batches(steps) >= self._limit(estimate):
            progress.end_epoch()
            loop.outcome = loop.outcome._replace(ends_epoch=True)
        self._decide_what_ends_epochs(estimate)
        ends_epoch = loop.outcome.ends_epoch
        self._set_step(progress.step - 1)  # Lightning is about to count it.
        self._set_epoch(progress.epoch - ends_epoch, begun=True)
        self._batches.is_last_batch = ends_epoch
        trainer.should_stop |= loop.finished
        if estimate:
            left = 0 if ends_epoch else self._in_batches(estimate.steps_left)
            self._fit.max_batches = self._batches.current.ready + left

    def after_batch(self, estimate: Estimate | None) -> None:
        """Decide whether Lightning validates now. Under DiLoCo it waits for the next exchange."""
        trainer, loop = self._trainer, self._loop
        if trainer.val_check_batch is None:  # It goes by the time.
            return
        self._validation_due |= self._crossed_interval(estimate)
        ends = loop.outcome.ends_epoch
        now = self._validation_due and (ends or loop.group.between_exchanges)
        self._validation_due &= not now
        trainer.val_check_batch = 1 if now else sys.maxsize

    def _crossed_interval(self, estimate: Estimate | None) -> bool:
        trainer, outcome = self._trainer, self._loop.outcome
        every, over_epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch is None
        if isinstance(every, float):
            if every == 1 or not estimate:
                return outcome.ends_epoch
            every = max(1, int(self._in_batches(estimate.steps_per_epoch) * every))
        if self.automatic:
            began = 0 if over_epochs else self._began_at
            before = self._in_batches(outcome.steps.start - 1 - began)
            after = self._in_batches(outcome.steps.stop - 1 - began)
        else:
            after = (self._batches.total if over_epochs else self._batches.current).ready
            before = after - 1
        too_short = outcome.ends_epoch and not over_epochs and after < every  # For this many peers.
        return bool(after // every > before // every or too_short)

    def _decide_what_ends_epochs(self, estimate: Estimate | None) -> None:
        """Once the limit has cut an epoch short, the data ends in the middle of later epochs."""
        progress = self._loop.progress
        none_was_cut = progress.epoch == progress.data_epoch
        self._loop.data_ends_epochs = none_was_cut or self._limit(estimate) == math.inf

    def _limit(self, estimate: Estimate | None) -> float:
        """An epoch's batches, if `limit_train_batches` ends it. The next goes on in the data."""
        limit = self._trainer.limit_train_batches
        whole = self._in_batches(estimate.steps_per_epoch) if estimate else math.inf
        if isinstance(limit, float):
            limit = max(1, int(whole * limit)) if estimate else math.inf
        return float(limit) if limit < whole else math.inf

    def _in_batches(self, steps: int) -> int:
        return steps * int(self._trainer.accumulate_grad_batches)

    def _set_step(self, step: int) -> None:
        if self.automatic:
            counts = self._epoch.automatic_optimization.optim_progress.optimizer.step.total
            self._epoch._batches_that_stepped = step  # The step that loggers show.
        else:
            counts = self._epoch.manual_optimization.optim_step_progress.total
        counts.ready = counts.completed = step

    def _set_epoch(self, epoch: int, begun: bool) -> None:
        for counts in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            counts.ready = counts.started = epoch + begun
            counts.processed = counts.completed = epoch
