"""TorchMetrics add up the ranks' states. In a site that is right only for those of training."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torchmetrics import Metric


class SiteMetrics:
    """Until it is closed, only a metric that a training batch updates is synced, and in training.

    It replaces the method of the class, since any hook may make a metric of its own.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._sync = module, Metric.sync
        self._metrics: list[Any] | None = None
        self._trained: set[int] = set()
        self._before: list[tuple[Any, int, dict[str, Any]]] = []  # Counts, and states to restore.
        self._logger_connector = connector = module.trainer._logger_connector

        def sync(metric: Any, *args: Any, **kwargs: Any) -> None:
            if id(metric) in self._trained and module.trainer.training:
                self._sync(metric, *args, **kwargs)

        def on_batch_end() -> None:  # No hook comes after the module's `on_train_batch_end`.
            self._settle()
            self._before = []
            type(connector).on_batch_end(connector)

        Metric.sync, connector.on_batch_end = sync, on_batch_end

    def close(self) -> None:
        Metric.sync = self._sync
        del self._logger_connector.on_batch_end

    @contextlib.contextmanager
    def training(self, counts: bool) -> Iterator[None]:
        """Around `training_step`. The updates of a filler or of padding don't count."""
        if self._metrics is None:
            self._metrics = [each for each in self._module.modules() if isinstance(each, Metric)]
        self._note(counts)
        yield
        self._settle()
        self._note(counts)

    def _note(self, counts: bool) -> None:
        self._before = [
            (metric, metric.update_count, {} if counts else _copy_of_state(metric))
            for metric in self._metrics or ()
        ]

    def _settle(self) -> None:
        for metric, count, state in self._before:
            if metric.update_count > count:
                self._trained.add(id(metric))
                for name, value in state.items():
                    setattr(metric, name, value)


def _copy_of_state(metric: Any) -> dict[str, Any]:
    state = metric.metric_state.items()
    return {name: v.clone() if isinstance(v, Tensor) else list(v) for name, v in state}
