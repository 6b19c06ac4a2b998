"""A script's own training loop as a peer: its passes over the loaders, and its steps."""

import atexit
import contextlib
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from gradnet.accelerate.evaluation import Evaluation
from gradnet.accelerate.late_peer import Lateness
from gradnet.accelerate.loaders import Loader
from gradnet.accelerate.schedules import ProcessCount, Schedule, steps_per_pass
from gradnet.errors import ConfigError
from gradnet.frameworks.feed import Batch, Feed, feed_of
from gradnet.frameworks.group import Group, packed
from gradnet.frameworks.loop import GroupLoop
from gradnet.frameworks.saving import Saves
from gradnet.frameworks.stand_in import own_optimizer
from gradnet.torch.optimizer_list import parameters_of

_CURE = (
    "Use accelerator.clip_grad_norm_, or call accelerator.unscale_gradients() first, where "
    "accelerator.sync_gradients is true"
)
_ONE_AT_A_TIME = (
    "Train on each batch before taking the next, inside `for batch in loader`. For endless "
    "batches write `while True: yield from loader`, and not itertools.cycle"
)


class Training:
    def __init__(self, accelerator: Any, group: Group) -> None:
        self.accelerator = accelerator
        self.loop = GroupLoop(group, self, _CURE)
        self.lateness = Lateness(self.loop)
        self.processes = ProcessCount(1)
        self.loaders: list[Loader] = []
        self.registered: list[Any] = []
        self.evaluation: Evaluation | None = None
        """The pass that has given the loop its latest batch, unless that is for training."""
        self.is_writing = False
        self.made_no_step = False
        """The last `optimizer.step()` has not moved the run."""
        self._group, self._saves = group, Saves(self.loop)
        self._optimizers: list[Any] = []
        self._models: list[Any] = []
        self._joined_with = 0  # So many optimizers and models.
        self._told_lengths: dict[Any, int | None] = {}  # By prepared scheduler: of the loader.
        self._schedules: dict[Any, Schedule] = {}
        self._feed: Feed | None = None
        self._knows_place = False
        self._group_size = 0  # The samples of a step, as the peers that began the run said.
        self._window: deque[Batch] = deque()
        self._rows = 0  # Of the whole window.
        self._batch: Batch | None = None  # The one that the loop holds, while a pass is open.
        self._used = self._passed_over = False  # That batch; any batch since the last step.
        self._factor = 1.0  # For its loss.
        self._weight: float | None = None  # In place of its rows.
        self._loss: torch.Tensor | None = None
        self._last_pass_was_split = False

    # Beginning

    def prepared(self, optimizers: list[Any], models: list[Any], schedulers: list[Any]) -> None:
        self._optimizers = [own_optimizer(each) for each in optimizers]
        trained = {parameter for each in self._optimizers for parameter in parameters_of(each)}
        self._models = [each for each in dict.fromkeys(models) if trained & set(each.parameters())]
        for scheduler in schedulers:
            self._told_lengths.setdefault(
                scheduler, self.loader.told_length if self.loaders else None
            )

    def join(self) -> None:
        """It is put off until the script needs the group, as `prepare` may be called again."""
        count = len(self._optimizers) + len(self._models)
        if self._models and count != self._joined_with:
            if self._group.is_member and self._knows_place and self.loop.progress.step:
                raise ConfigError("prepare all models and optimizers before training begins")
            self._joined_with, self._knows_place, self._schedules = count, False, {}
            self.loop.join(self._optimizers, self._models)
            atexit.unregister(self._finish_at_exit)
            atexit.register(self._finish_at_exit)
        if self._group.is_member:
            self._pace_schedulers()

    def find_place(self) -> None:
        """Learn where the run stands. That is put off too, as a checkpoint may be loaded first."""
        self.join()
        if self._group.is_member and not self._knows_place:
            self._knows_place, before = True, self.loop.progress.step
            self.loop.take_groups_state()
            self.lateness.unseen_steps += self.loop.progress.step - before

    def before_loading(self) -> None:
        """A script that loads after its steps, as for the best model, has ended its training."""
        self.join()
        if self._batch:
            raise ConfigError("a peer can't load a checkpoint while it trains. Start it again")
        if self._last_pass_was_split or self.lateness.passes or self.loop.outcome.steps:
            self.finish()

    def checkpoint_loaded(self, steps: int, position: int) -> None:
        """For one that was saved without gradnet, the optimizer's and scheduler's counts tell."""
        if self._group.is_member:
            self.loop.progress.begin_at(max(steps, position), position)
            self.lateness.passes, self.lateness.unseen_steps = self.loop.progress.epoch, 0
            self._knows_place = False
            self._window.clear()

    @property
    def loader(self) -> Loader:
        """The one for training: the first that shuffles, or else the first."""
        return next((each for each in self.loaders if each.shuffles), self.loaders[0])

    def expected_batches(self) -> int:
        self.find_place()
        alone, count = len(self.loader.prepared), self._accumulation
        if not (self._group.is_member and (estimate := self.loop.estimate(self._fed(), count))):
            return alone
        if not (self._group_size or self.loop.progress.sizes):
            self._group_size = sum(self._group.gather("size", estimate.own).values())
        samples = estimate.samples_per_step if self.loop.progress.sizes else self._group_size
        return alone if samples == estimate.own else math.ceil(estimate.size * count / samples)

    def _fed(self) -> Feed:
        seed = self.accelerator.dataloader_config.data_seed or 0
        self._feed = self._feed or feed_of(self.loader.given, seed)
        return self._feed

    @property
    def _accumulation(self) -> int:
        return int(self.accelerator.gradient_accumulation_steps)

    def _pace_schedulers(self) -> None:
        """One that doesn't step with the optimizer is left to the script, as by the wrappers."""
        for prepared, told in self._told_lengths.items():
            if prepared in self._schedules or not prepared.step_with_optimizer:
                continue
            count, scheduler, per_pass = self._accumulation, prepared.scheduler, None
            if estimate := self.loop.estimate(self._fed(), count) if self.loaders else None:
                lengths = [*filter(None, [told]), len(self.loader.prepared)]
                per_pass = steps_per_pass(scheduler, lengths, count, self.processes)
            self._schedules[prepared] = Schedule(
                scheduler,
                self.loop,
                estimate,
                per_pass,
                lambda: bool(self._batch) or not self.loaders,
            )

    # Passes over a loader

    def train(self) -> Generator[Any, None, None]:
        """A pass is the rest of the run's epoch. One that the peer has missed is a single batch."""
        self.find_place()
        if not self._group.is_member:  # A look at the data, before or after training.
            yield from self.loader.given
            return
        loop, epoch, count = self.loop, self.loop.progress.epoch, 0
        skips = self.lateness.skips_pass([*self._schedules, *self.registered])
        try:
            if skips:  # Scripts expect a pass to have given them a loss.
                yield self._hold(self._fed().padding(self._group.wrapper, 0), 0.0, last=True)
                return
            while loop.progress.epoch == epoch and not loop.finished:
                count += 1
                yield self._next_batch()
                self._passed_over |= not self._used
                self._use(0.0)
            self.loader.length = count
        finally:
            if self._batch and self._batch.rows and not self._used:  # The script only looked at it.
                self._window.appendleft(self._batch)
            self._batch = None
            self.lateness.passes += loop.progress.epoch != epoch
            self._let_step()

    def evaluate(self, loader: Loader) -> Generator[Any, None, None]:
        evaluation = Evaluation(self._group, loader.given)
        in_training = torch.is_grad_enabled() and any(model.training for model in self._models)
        if in_training and (self._group.diloco or (self._batch and not self._used)):
            yield from loader.given  # It may be a second source of the training loop.
            return
        with self._group.shared_weights(), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "evaluation", None)
            for batch in evaluation.batches():
                self.evaluation = evaluation
                yield batch
        self._last_pass_was_split = evaluation.is_split
        if loader is not self.loader:
            loader.length = evaluation.count

    def parts_of(self, topic: str, own: Any) -> list[Any]:
        """Each peer's value, if the last pass has given each only a part of the batches."""
        if self.evaluation:  # Every peer's loop gets the rest, so that the sums are whole.
            self.evaluation.stop_sharing()
        if self.evaluation or not self._last_pass_was_split or self.lateness.is_skipping:
            return [own]
        is_padding = topic == "gather" and self._batch is not None and not self._batch.rows
        posts = self._group.gather(topic, (is_padding, own))
        if not all(posts.values()):
            raise ConfigError(f"accelerator.{topic} takes plain data of up to 128 KiB on a peer")
        return [value for _, (padding, value) in sorted(posts.items()) if not padding] or [own]

    def _next_batch(self) -> Any:
        if not self._window:
            self._window.extend(self.loop.window(self._fed(), self._accumulation))
            self._rows = sum(batch.rows for batch in self._window)
        batch, self._last_pass_was_split = self._window.popleft(), True
        factor = batch.rows / self._rows * self._accumulation if batch.rows else 0.0
        return self._hold(batch, factor, last=not self._window)

    def _hold(self, batch: Batch, factor: float, last: bool) -> Any:
        self._batch, self._factor, self._used, self._weight = batch, factor, False, None
        self.evaluation = None
        # `accumulate` counts on from here, and syncs at each multiple.
        self.accelerator.step = self._accumulation - 1 if last else 0
        self._let_step()
        return batch.data

    def _let_step(self) -> None:
        if self.made_no_step:
            self.made_no_step, self.accelerator.sync_gradients = False, True

    # A step

    def add_weight(self, weight: float) -> None:
        if self._batch and self._used:
            raise ConfigError("call accelerator.add_weight() once a batch, before backward()")
        self._weight = weight

    def weighted(self, loss: torch.Tensor) -> torch.Tensor:
        """accelerate gives each batch of a step the same weight, whatever its rows."""
        self.find_place()
        if not self._group.is_member:
            raise ConfigError(
                "backward() must come after prepare() has had the model and its optimizer, and "
                "before end_training() or a load_state() that follows training"
            )
        if self.is_idle:
            return loss * 0
        if not self.loaders:  # The script draws its own batches.
            if self.accelerator.gradient_accumulation_steps == 1:
                self._let_step()
            self.loop.begin_step()
            self.loop.use(None, 1.0 if self._weight is None else self._weight)
            self._weight = None
        elif self.evaluation and not self._batch:
            raise ConfigError(
                "the loop trains on another loader than the one whose samples the peers share: the "
                "first prepared loader that shuffles, or else the first. Prepare that one first"
            )
        elif not self._batch or (self._used and self._passed_over):
            raise ConfigError(f"gradnet can't tell which batch this loss is of. {_ONE_AT_A_TIME}")
        elif self.evaluation:  # It is a second source of the training loop.
            self.evaluation.stop_sharing()
        self._use(self._weight)
        if self._factor and not self.loop.takes_turns:
            self.loop.report({"loss": loss.item()}, self._factor)
        self._loss = loss
        return loss * self._factor

    @property
    def is_idle(self) -> bool:
        """Whether the loop's iterations make no steps: the run is past them."""
        return self._group.is_member and (self.lateness.is_skipping or self.loop.finished)

    def share(self) -> None:
        if not self.loop.is_shared and not self.lateness.run_has_ended():
            self.loop.share()

    def step(self, optimizer: Any, step: Callable[[], None], weight: float | None) -> None:
        """`step` is accelerate's own, which goes through any `GradScaler`."""
        self.find_place()
        loop, before = self.loop, self.loop.outcome
        if weight is not None:
            if loop.is_shared:
                raise ConfigError(
                    "step(weight=) comes too late after clipping, which needs the group's "
                    "gradient. Call accelerator.add_weight() before backward() instead"
                )
            loop.set_weight(weight)
        if (
            not loop.is_shared
            and self._group.is_member
            and (self.is_idle or self.lateness.run_has_ended())
        ):
            self._make_no_step(optimizer)
            return
        step_before = loop.progress.step
        step()
        if loop.outcome is before:  # This peer's gradient overflowed.
            loop.step(own_optimizer(optimizer))
        steps = loop.outcome.steps
        self.lateness.unseen_steps += loop.progress.step - step_before - bool(steps)
        if self._loss is not None and "loss" in loop.outcome.scalars:
            self._loss.data.fill_(loop.outcome.scalars["loss"])  # So the script logs the run's.
        self._loss, self._passed_over = None, False
        if not (steps or loop.takes_turns):
            self._make_no_step(optimizer)
        elif not optimizer.step_was_skipped:
            for schedule in self._schedules.values():
                schedule.count_step(optimizer)

    def _make_no_step(self, optimizer: Any) -> None:
        """Scripts count a step where `sync_gradients` is true."""
        optimizer.zero_grad()
        self.made_no_step, self.accelerator.sync_gradients = True, False

    def _use(self, weight: float | None) -> None:
        if self._batch and not self._used:
            self._used = True
            self.loop.use(self._batch, weight)

    # Ending

    def finish(self) -> None:
        atexit.unregister(self._finish_at_exit)
        if self._group.is_member:
            self.loop.end_rounds()
            if self._knows_place:
                self.lateness.announce_end()
            for schedule in self._schedules.values():
                schedule.warn_if_unfinished()
            self.loop.finish()
        self.lateness.is_skipping = False

    def _finish_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self.finish()

    # Saving

    @contextlib.contextmanager
    def writing(self, folder: Any, name: str, is_file: bool = False) -> Iterator[bool]:
        if self.is_writing:
            yield True
            return
        self.join()
        path, late = os.path.join(folder, name) if is_file else str(folder), self.lateness
        if late.is_skipping or (
            late.unseen_steps and late.would_overwrite(path, self._saves.step_of(folder, name))
        ):
            yield False
            return
        with self._saves.writing(folder, name) as self.is_writing:
            try:
                yield self.is_writing
            finally:
                self.is_writing = False

    def state_dict(self) -> dict[str, Any]:
        """For a joining peer."""
        numbered = enumerate(self.registered)
        paced = [*self._schedules, *(each.scheduler for each in self._schedules)]
        states = {str(n): each.state_dict() for n, each in numbered if each not in paced}
        return {key: state for key, state in states.items() if packed(state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number, each in enumerate(self.registered):
            if str(number) in state:
                each.load_state_dict(state[str(number)])
