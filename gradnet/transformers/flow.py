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
        self._has_led = False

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
        if loop.take_groups_state():
            args.eval_on_start = False  # It would use up the patience for early stopping.
        training.history.show_totals()
        training.plan()
        self._set_counts(state)
        self._trainer._initial_global_step = state.global_step  # For its steps per second.
        state.is_world_process_zero = state.is_local_process_zero = loop.group.is_leader
        self._has_led = loop.group.is_leader
        control.should_training_stop = loop.finished or state.global_step >= state.max_steps

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._training.end_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        loop = self._loop
        self._set_counts(state)
        for step in loop.outcome.steps:
            state.global_step = step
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
        control.should_save |= self._training.save_is_due
        self._training.save_is_due = False
        self._follow_leader(args, state, control, more)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        outcome = self._loop.outcome
        if control.should_epoch_stop and not outcome.ends_epoch:  # A callback has cut it short.
            self._loop.progress.end_epoch()
            self._training.plan()
            control.should_training_stop |= state.global_step >= state.max_steps
        if outcome.steps or outcome.ends_epoch:
            super().on_epoch_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.finish()

    def _may_evaluate(self, control: Any) -> bool:
        return bool(control.should_training_stop or self._loop.group.between_exchanges)

    def _set_counts(self, state: Any) -> None:
        progress, estimate = self._loop.progress, self._training.estimate
        state.global_step = progress.step
        state.epoch = float(estimate.epochs if estimate else progress.epoch)

    def _follow_leader(self, args: Any, state: Any, control: Any, more: dict[str, Any]) -> None:
        """A peer that takes over now begins the callbacks that only the leader had begun."""
        leads = self._loop.group.is_leader
        takes_over, self._has_led = leads and not self._has_led, leads or self._has_led
        state.is_world_process_zero = state.is_local_process_zero = leads
        for callback in self._trainer.callback_handler.callbacks:
            if takes_over and callback is not self and _begins_only_on_leader(callback):
                if hasattr(callback, "_initialized"):
                    callback._initialized = False
                callback.on_train_begin(args, state, control, **more)
            if leads and isinstance(callback, ProgressCallback):
                callback.training_bar.total = state.max_steps


def _begins_only_on_leader(callback: Any) -> bool:
    """The trackers of transformers do, and so does any callback that asks for process zero."""
    names = getattr(getattr(callback.on_train_begin, "__code__", None), "co_names", ())
    homes = (kind.__module__ for kind in type(callback).__mro__)
    is_tracker = any(home.startswith("transformers.integrations") for home in homes)
    return is_tracker or any(name.endswith("process_zero") for name in names)
