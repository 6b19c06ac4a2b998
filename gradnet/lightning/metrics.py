"""TorchMetrics add up the ranks' states. In a site that is right only for those of training."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torchmetrics import Metric


class SiteMetrics:
    """Until it is closed, only a metric that `training_step` updates is synced, and in training.

    It replaces the method of the class, since any hook may make a metric of its own.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._sync = module, Metric.sync
        self._metrics: list[Any] | None = None
        self._trained: set[int] = set()

        def sync(metric: Any, *args: Any, **kwargs: Any) -> None:
            if id(metric) in self._trained and module.trainer.training:
                self._sync(metric, *args, **kwargs)

        Metric.sync = sync

    def close(self) -> None:
        Metric.sync = self._sync

    @contextlib.contextmanager
    def training(self, counts: bool) -> Iterator[None]:
        """Around `training_step`. The updates of a filler or of padding don't count."""
        if self._metrics is None:
            self._metrics = [each for each in self._module.modules() if isinstance(each, Metric)]
        updates = [metric.update_count for metric in self._metrics]
        states = [] if counts else [_copy_of_state(metric) for metric in self._metrics]
        yield
        pairs = zip(self._metrics, updates, strict=True)
        self._trained |= {id(metric) for metric, count in pairs if metric.update_count != count}
        for metric, state in zip(self._metrics, states, strict=False):
            for name, value in state.items():
                setattr(metric, name, value)


def _copy_of_state(metric: Any) -> dict[str, Any]:
    state = metric.metric_state.items()
    return {name: v.clone() if isinstance(v, Tensor) else list(v) for name, v in state}
