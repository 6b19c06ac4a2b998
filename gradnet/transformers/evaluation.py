"""Shares out the batches of `Trainer`'s evaluation loop, which still sees the outputs of all."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device

from gradnet.frameworks.evaluation import Sharing
from gradnet.frameworks.group import Group
from gradnet.transformers.training import trl_metrics


def may_share(loader: Any) -> bool:
    """A stream, or a loader that a subclass has made in another way, is evaluated by every peer."""
    return type(loader) is DataLoaderShard and hasattr(loader.dataset, "__getitem__")


class SharedBatches:
    """Stands for `loader`. It reads a round's batches ahead, so that this peer can compute one."""

    def __init__(self, trainer: Any, group: Group, loader: Any) -> None:
        self.current: Any = None
        self._trainer, self._group, self._loader = trainer, group, loader
        self._sharing: Sharing | None = None
        self._round: list[Any] = []
        self._start = self._index = 0
        self._outputs: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader, self._start, self._sharing = self._loader, 0, None
        batches = (send_to_device(each, loader.device) for each in loader.base_dataloader)
        loader.begin()  # Trainer trims what it gathers for the loader's last batch.
        try:
            while taken := list(islice(batches, self._sharing.width if self._sharing else 1)):
                self._round, self._outputs = taken, []
                for self._index, self.current in enumerate(taken):
                    loader.end_of_dataloader = self._start + self._index == len(self) - 1
                    yield self.current
                self._start += len(taken)
        finally:
            loader.end()

    def outputs(self, prediction_step: Callable[[Any], Any]) -> Any:
        """What `prediction_step` gives for the `current` batch."""
        trainer = self._trainer

        def compute(batch: Any) -> Any:
            with trl_metrics(trainer, "eval") as noted:
                return prediction_step(batch), dict(noted)

        if not self._outputs:
            self._sharing = self._sharing or Sharing(self._group, self.current, len(self))
            self._outputs = self._sharing.run(self._start, self._round, compute)
        outputs, noted = self._outputs[self._index]
        for name, values in noted.items():
            trainer._metrics["eval"][name] += values
        return send_to_device(outputs, trainer.args.device)
