"""A script's own training loop as a peer. The script counts its epochs, and often its steps."""

import atexit
import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from gradnet.accelerate.evaluation import Evaluation
from gradnet.accelerate.loaders import Loader
from gradnet.accelerate.schedules import ProcessCount, steps_per_pass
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
_MAX_EMPTY_PASSES = 10_000


class Training:
    def __init__(self, accelerator: Any, group: Group) -> None:
        self.accelerator = accelerator
        self.loop = GroupLoop(group, self, _CURE)
        self.processes = ProcessCount(1)
        self.loaders: list[Loader] = []
        self.registered: list[Any] = []
        self.evaluation: Evaluation | None = None
        """The pass that has given the loop its latest batch, unless that is for training."""
        self.is_writing = False
        self.is_passing_epochs = False
        """The script's loop is in an epoch that the run had completed before this peer came."""
        self.repeats = False
        """The loop's last turn has made no step."""
        self._group, self._saves = group, Saves(self.loop)
        self._optimizers: list[Any] = []
        self._schedulers: dict[
            Any, list[int]
        ] = {}  # And the lengths that the script had been told.
        self._feed: Feed | None = None
        self._arrived = False
        self._group_size = 0  # The samples of a step, as the peers that began the run said.
        self._told: list[int] = []
        self._passes = 0  # The epochs that the script's loop has been through.
        self._unseen_steps = 0
        self._window: deque[Batch] = deque()
        self._batch: Batch | None = None  # The one that the loop holds.
        self._used = False
        self._rows, self._share = 0, 1.0  # Of the whole window; the factor for the batch's loss.
        self._weight: float | None = None  # In place of the batch's rows.
        self._loss: torch.Tensor | None = None
        self._holds_a_part = False

    # Beginning

    def prepared(self, optimizers: list[Any], models: list[Any], schedulers: list[Any]) -> None:
        """Join once there are an optimizer and its model, and again if more are added."""
        own = [own_optimizer(each) for each in optimizers]
        trained = {parameter for each in own for parameter in parameters_of(each)}
        models = [model for model in dict.fromkeys(models) if trained & set(model.parameters())]
        for scheduler in schedulers:
            self._schedulers.setdefault(scheduler, list(self._told))
        if models and [*own, *models] != self._optimizers:
            if self._arrived and self._group.is_member and self.loop.progress.step:
                raise ConfigError("prepare all models and optimizers before training begins")
            self._optimizers, self._arrived = [*own, *models], False
            self.loop.join(own, models)
            atexit.unregister(self._finish_at_exit)
            atexit.register(self._finish_at_exit)
        if self._arrived:
            self._pace_schedulers()

    @property
    def loader(self) -> Loader | None:
        """The one for training: the first that shuffles, or else the first."""
        return self._training_loader if self.loaders else None

    @property
    def _training_loader(self) -> Loader:
        return next((each for each in self.loaders if each.shuffles), self.loaders[0])

    def arrive(self) -> None:
        """Learn where the run stands. That is put off until the script needs it."""
        if self._arrived or not self._group.is_member:
            return
        self._arrived = True
        self._pace_schedulers()
        before = self.loop.progress.step
        self.loop.arrive()
        self._unseen_steps += self.loop.progress.step - before

    def checkpoint_loaded(self) -> None:
        self._passes, self._arrived, self._unseen_steps = self.loop.progress.epoch, False, 0
        self._window.clear()
        self._batch = None

    def expected_batches(self) -> int:
        loader = self._training_loader
        if not self._group.is_member or (feed := self._fed()).size is None:
            return len(loader.prepared)
        self.arrive()
        count = self._accumulation
        estimate = self.loop.estimate(feed, count)
        assert estimate
        if not (self._group_size or self.loop.progress.sizes):
            self._group_size = sum(self._group.gather("size", estimate.own).values())
        samples = estimate.samples_per_step if self.loop.progress.sizes else self._group_size
        alone = samples == estimate.own
        self._told = [len(loader.prepared) if alone else math.ceil(feed.size * count / samples)]
        return self._told[0]

    def _fed(self) -> Feed:
        loader = self._training_loader
        seed = self.accelerator.dataloader_config.data_seed or 0
        self._feed = self._feed or feed_of(loader.given, seed)
        return self._feed

    @property
    def _accumulation(self) -> int:
        return int(self.accelerator.gradient_accumulation_steps)

    def _pace_schedulers(self) -> None:
        """One that doesn't step with the optimizer is left to the script, as by the wrappers."""
        loop, loader, count = self.loop, self.loader, self._accumulation
        for prepared, told in self._schedulers.items():
            scheduler = prepared.scheduler
            if not prepared.step_with_optimizer or scheduler in self._group.wrapper._tracked.paced:
                continue
            steps = estimate = None
            if loader is not None and (estimate := loop.estimate(self._fed(), count)):
                lengths = [*told, len(loader.prepared)]
                steps = steps_per_pass(scheduler, lengths, count, self.processes)
            if estimate and steps:
                loop.pace(scheduler, lambda e=estimate, s=steps: math.floor(e.passes * s), True)  # type: ignore[misc]
            else:
                loop.pace(scheduler, lambda: loop.progress.step // loop.turns)

    # Passes over a loader

    def train(self) -> Generator[Any, None, None]:
        """A pass is the rest of the run's epoch. It is empty while the script's loop is behind."""
        if not self._group.has_joined:
            loader = self._training_loader
            yield from loader.given  # A look at the data, before the model is prepared.
            return
        self.arrive()
        loop, epoch, count = self.loop, self.loop.progress.epoch, 0
        self.is_passing_epochs = self._passes < epoch
        if self.is_passing_epochs or loop.finished:
            self._pass_empty()
            return
        if self._batch and not self._used:  # The script has only looked at it.
            self._window.appendleft(self._batch)
            self._batch = None
        try:
            while loop.progress.epoch == epoch and not loop.finished:
                self._next_batch()
                assert self._batch
                count += 1
                yield self._batch.data
                self._use(0.0)  # If the loop has passed over it.
            loader = self._training_loader
            loader.length = count
        finally:
            self._passes += loop.progress.epoch != epoch

    def evaluate(self, loader: Loader) -> Generator[Any, None, None]:
        evaluation = Evaluation(self._group, loader.given)
        beside_training = self._batch is not None and not self._used
        with contextlib.ExitStack() as stack:
            if not beside_training:
                stack.enter_context(self._group.shared_weights())
            stack.callback(setattr, self, "evaluation", None)
            for batch in evaluation.batches():
                self.evaluation = None if beside_training else evaluation
                yield batch
        if not beside_training:
            self._holds_a_part = evaluation.is_split
            if loader is not self.loader:
                loader.length = evaluation.count

    def parts_of(self, topic: str, own: Any) -> list[Any]:
        """Each peer's value, if the last pass has given each only a part of the batches."""
        if not self._holds_a_part:
            return [own]
        posts = self._group.gather(topic, (self._batch is None or self._batch.rows > 0, own))
        if not all(posts.values()):
            raise ConfigError(f"accelerator.{topic} takes plain data of up to 128 KiB on a peer")
        return [value for _, (real, value) in sorted(posts.items()) if real] or [own]

    def _next_batch(self) -> None:
        accelerator, count = self.accelerator, self._accumulation
        if not self._window:
            self._window.extend(self.loop.window(self._fed(), count))
            self._rows = sum(batch.rows for batch in self._window)
        self._batch, self._used, self._weight = self._window.popleft(), False, None
        self._share = self._batch.rows / self._rows * count if self._rows else 0.0
        self._holds_a_part, self.evaluation, self.repeats = True, None, False
        # `accumulate` counts on from here, and syncs at each multiple.
        accelerator.step = 0 if self._window else count - 1
        accelerator.sync_gradients = not self._window

    def _pass_empty(self) -> None:
        self._passes += 1
        if self._passes > self.loop.progress.epoch + _MAX_EMPTY_PASSES:
            raise ConfigError(
                "the run has ended, but this peer's loop goes on, as it has counted fewer steps "
                "than the peers that began. Count by accelerator.global_step"
            )

    # A step

    def add_weight(self, weight: float) -> None:
        if self._used:
            raise ConfigError("call accelerator.add_weight() once a batch, before backward()")
        self._weight = weight

    def weighted(self, loss: torch.Tensor) -> torch.Tensor:
        """accelerate gives each batch of a step the same weight, whatever its rows."""
        if not self._group.has_joined:
            raise ConfigError("give accelerator.prepare() the model and its optimizer first")
        if not self.loaders:  # The script draws its own batches.
            self.arrive()
            self.loop.begin_step()
            self.loop.use(None, 1.0 if self._weight is None else self._weight)
            self._weight = None
        elif self._batch is None or (self.evaluation and self._used and self.loop.stepped):
            raise ConfigError(
                "the loop trains on another loader than the one whose samples the peers share: the "
                "first prepared loader that shuffles, or else the first. Prepare that one first"
            )
        elif self.evaluation:  # It is a second source of the training loop.
            self.evaluation.stop_sharing()
        self._use(self._weight)
        if self._share and not self.loop.takes_turns:
            self.loop.report({"loss": loss.item()}, self._share)
        self._loss = loss
        return loss * self._share

    def share(self) -> None:
        if not self.loop.is_shared and not self._has_ended():
            self.loop.share()

    def step(self, optimizer: Any, step: Callable[[], None], weight: float | None) -> None:
        """`step` is accelerate's own, which goes through any `GradScaler`."""
        loop, before = self.loop, self.loop.outcome
        if weight is not None:
            if loop.is_shared:
                raise ConfigError(
                    "step(weight=) comes too late after clipping, which needs the group's "
                    "gradient. Call accelerator.add_weight() before backward() instead"
                )
            loop.set_weight(weight)
        if not loop.is_shared and self._has_ended():
            self.accelerator.sync_gradients = False
            return
        step_before = loop.progress.step
        step()
        if loop.outcome is before:  # This peer's gradient overflowed.
            loop.step(own_optimizer(optimizer))
        steps = loop.outcome.steps
        self._unseen_steps += loop.progress.step - step_before - bool(steps)
        if self._loss is not None and "loss" in loop.outcome.scalars:
            self._loss.data.fill_(loop.outcome.scalars["loss"])  # So the script logs the run's.
        self._loss, self.repeats = None, not steps
        if self.repeats and not loop.takes_turns:  # So the script doesn't count a step.
            optimizer.zero_grad()
            self.accelerator.sync_gradients = False

    def _use(self, weight: float | None) -> None:
        if self._batch and not self._used:
            self._used = True
            self.loop.use(self._batch, weight)

    # Ending

    def _has_ended(self) -> bool:
        """A late peer's loop may count its own steps. It must not train on when the others stop."""
        group, loop = self._group, self.loop
        if loop.finished or not self._unseen_steps or group.diloco or not group.is_member:
            return loop.finished
        topics = {""}
        while topics - {"late", "finished"}:  # The others are evaluating, and may stop after that.
            topics = {topic for topic, _ in group.hear_all("late", None).values()}
        loop.finished = "finished" in topics
        return loop.finished

    def finish(self) -> None:
        atexit.unregister(self._finish_at_exit)
        if self._group.is_member:
            self.loop.end_rounds()
            if self._arrived and not self._unseen_steps:
                self._group.hear("finished", None)
            self.loop.finish()
        self.is_passing_epochs = False

    def _finish_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self.finish()

    # Saving

    @contextlib.contextmanager
    def writing(self, folder: Any, name: str) -> Iterator[bool]:
        if self.is_writing or self.is_passing_epochs:  # It would overwrite those epochs' saves.
            yield self.is_writing
            return
        with self._saves.writing(folder, name) as self.is_writing:
            try:
                yield self.is_writing
            finally:
                self.is_writing = False

    def state_dict(self) -> dict[str, Any]:
        """For a joining peer."""
        paced = self._group.wrapper._tracked.paced
        kept = [o for o in self.registered if getattr(o, "scheduler", o) not in paced]
        states = {str(self.registered.index(each)): each.state_dict() for each in kept}
        return {
            "saves": self.accelerator.project_configuration.iteration,
            "registered": {key: state for key, state in states.items() if packed(state)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accelerator.project_configuration.iteration = state["saves"]
        for number, each in enumerate(self.registered):
            if str(number) in state["registered"]:
                each.load_state_dict(state["registered"][str(number)])
