"""Keeps `gather_object` and TorchMetrics from counting an evaluation's rows once for each rank.

They join the ranks' values without the `Accelerator`, and assume that each rank had other batches.
"""

import sys
from collections.abc import Callable
from typing import Any

from accelerate.utils import operations

_originals: dict[str, Any] = {}


def watch(is_whole: Callable[[str, Any], bool]) -> None:
    """From now on they leave a rank's value as it is if `is_whole(topic, value)`."""

    def gather_object(own: Any) -> Any:
        return list(own) if is_whole("gather_object", own) else _originals["gather_object"](own)

    def sync(metric: Any, *args: Any, **kwargs: Any) -> None:
        if not is_whole("Metric.compute", metric.metric_state):
            _originals["sync"](metric, *args, **kwargs)

    _originals.setdefault("gather_object", operations._gpu_gather_object)
    operations._gpu_gather_object = gather_object
    if torchmetrics := sys.modules.get("torchmetrics"):
        _originals.setdefault("sync", torchmetrics.Metric._sync_dist)
        torchmetrics.Metric._sync_dist = sync
