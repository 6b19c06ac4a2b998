"""Has `Trainer` log, evaluate, save and stop by the run's count."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import DefaultFlowCallback, ProgressCallback

from gradnet.transformers.training import Training

_AT_EXCHANGES = ("should_evaluate", "should_save")


class Flow(DefaultFlowCallback):
    """It comes before all other callbacks, so those see the run's step."""

    def __init__(self, training: Training) -> None:
        self._training, self._loop, self._trainer = training, training.loop, training.trainer
        self._postponed: set[str] = set()

    @contextlib.contextmanager
    def in_place_of_default(self) -> Iterator[None]:
        callbacks = self._trainer.callback_handler.callbacks
        defaults = [each for each in callbacks if type(each) is DefaultFlowCallback]
        callbacks[:] = [self, *(each for each in callbacks if each not in defaults)]
        try:
            yield
        finally:
            callbacks[:] = [*defaults, *(each for each in callbacks if each is not self)]

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        training, loop = self._training, self._loop
        state.num_train_epochs = training.epochs
        loop.progress.begin_at(state.global_step, int(state.epoch or 0))
        training.history.begin()
        loop.arrive()
        training.history.show_totals()
        training.plan()
        self._show_place(state)
        self._trainer._initial_global_step = state.global_step  # For its steps per second.
        state.is_world_process_zero = state.is_local_process_zero = loop.group.is_leader
        control.should_training_stop = loop.finished or state.global_step >= state.max_steps

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._training.end_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        loop = self._loop
        self._show_place(state)
        for state.global_step in loop.outcome.steps:
            super().on_step_end(args, state, control)
        control.should_epoch_stop |= loop.outcome.ends_epoch
        control.should_training_stop |= loop.finished or state.global_step >= state.max_steps
        if control.should_training_stop:
            loop.end_rounds()
        # Under DiLoCo the group's model changes only with an exchange.
        self._postponed |= {flag for flag in _AT_EXCHANGES if getattr(control, flag)}
        for flag in _AT_EXCHANGES:
            setattr(control, flag, flag in self._postponed and self._may_evaluate(control))
        if self._may_evaluate(control):
            self._postponed.clear()
        self._follow_leader(args, state, control, more)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._loop.outcome.steps or self._loop.outcome.ends_epoch:
            super().on_epoch_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.finish()

    def _may_evaluate(self, control: Any) -> bool:
        return bool(control.should_training_stop or self._loop.group.between_exchanges)

    def _show_place(self, state: Any) -> None:
        progress, estimate = self._loop.progress, self._training.estimate
        state.global_step = progress.step
        state.epoch = float(estimate.epochs if estimate else progress.epoch)

    def _follow_leader(self, args: Any, state: Any, control: Any, more: dict[str, Any]) -> None:
        """A peer that takes over begins its progress bar and its trackers then."""
        leads = self._loop.group.is_leader
        takes_over = leads and not state.is_world_process_zero
        state.is_world_process_zero = state.is_local_process_zero = leads
        for callback in self._trainer.callback_handler.callbacks:
            is_bar = isinstance(callback, ProgressCallback)
            is_tracker = any("integrations" in kind.__module__ for kind in type(callback).__mro__)
            if takes_over and (is_tracker or (is_bar and callback.training_bar is None)):
                if hasattr(callback, "_initialized"):
                    callback._initialized = False
                callback.on_train_begin(args, state, control, **more)
            if is_bar and leads:
                callback.training_bar.total = state.max_steps
