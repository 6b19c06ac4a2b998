"""The methods of accelerate's `Accelerator` that a peer overrides."""

import contextlib
import functools
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, SupportsFloat

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply

from gradnet.accelerate.evaluation import Padding, concatenated
from gradnet.accelerate.loaders import Loader
from gradnet.accelerate.saving import last_number
from gradnet.accelerate.training import Training
from gradnet.errors import ConfigError, StateError, check_version
from gradnet.frameworks.group import Group, group_named
from gradnet.frameworks.stand_in import StandIn
from gradnet.torch.schedules import position_of

log = logging.getLogger("gradnet.torch")

_ACCELERATES_OWN = frozenset(inspect.signature(accelerate.Accelerator.__init__).parameters)
_STEP_FILE = "gradnet.json"
_STEP_FILE_VERSION = 1


class Accelerator(accelerate.Accelerator):
    """accelerate's `Accelerator`, as a peer. With no coordinator, the script runs alone.

    Args:
        url: The coordinator's invitation or URL. Defaults to `GRADNET_COORDINATOR`.
        **kwargs: accelerate's own keywords, and those of `gradnet.connect`. With `local_steps`,
            also those of `DiLoCo`.
    """

    def __new__(cls, *args: Any, url: str | None = None, **kwargs: Any) -> "Accelerator":
        kind = cls
        if group_named(url, _options_in(kwargs)) and not issubclass(cls, _Peer):
            bases = (_Peer,) if cls is Accelerator else (cls, _Peer)
            kind = type(cls.__name__, bases, {"__module__": cls.__module__})
        return object.__new__(kind)

    def __init__(self, *args: Any, url: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **{key: kwargs[key] for key in kwargs.keys() & _ACCELERATES_OWN})
        self._steps = 0
        self._saved_steps: int | None = None  # In the checkpoint that is being loaded.
        self.register_save_state_pre_hook(self._write_steps)
        self.register_load_state_pre_hook(self._read_steps)

    @property
    def global_step(self) -> int:
        """The run's steps so far. A late peer's own count is smaller, so stop and log by this."""
        return self._steps

    def add_weight(self, weight: SupportsFloat) -> None:
        """Before `backward`: the tokens over which the loss is a mean, in place of the rows."""

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if type(prepared) is AcceleratedOptimizer:
            prepared.__class__, prepared.accelerator = _Optimizer, self
        return prepared

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        super().load_state(*args, **kwargs)
        self._steps = self._saved_steps or self._steps_in_state()

    def _write_steps(self, _models: Any, _weights: Any, folder: Any) -> None:
        """accelerate itself saves no count."""
        if self.is_local_main_process:
            saved = {"version": _STEP_FILE_VERSION, "global_step": self._steps}
            Path(folder, _STEP_FILE).write_text(json.dumps(saved))

    def _read_steps(self, _models: Any, folder: Any) -> None:
        self._saved_steps = None
        if (path := Path(folder, _STEP_FILE)).exists():
            saved = json.loads(path.read_bytes())
            check_version(str(path), saved.get("version"), _STEP_FILE_VERSION, StateError)
            self._saved_steps = saved["global_step"]

    def _steps_in_state(self) -> int:
        """For a checkpoint of accelerate's own: the optimizers' counts, or else a scheduler's."""
        steps = 0
        for optimizer in self._optimizers:
            states = [state for state in optimizer.state.values() if isinstance(state, dict)]
            steps += max((int(state.get("step", 0)) for state in states), default=0)
        return steps or self._position() // int(self.num_processes)

    def _position(self) -> int:
        return max((position_of(each.scheduler) for each in self._schedulers), default=0)

    def _step(self, optimizer: Any, step: Callable[[], None], weight: SupportsFloat | None) -> None:
        step()
        self._steps += self.sync_gradients


class _Optimizer(AcceleratedOptimizer):
    def step(self, closure: Any = None, *, weight: SupportsFloat | None = None) -> None:
        """`weight` is as for `Accelerator.add_weight`, but for all the batches of this step."""
        self.accelerator._step(self, functools.partial(super().step, closure), weight)


class _Peer(Accelerator):
    flag_tensor: torch.Tensor | None

    def __init__(self, *args: Any, url: str | None = None, **kwargs: Any) -> None:
        group = group_named(url, _options_in(kwargs))
        assert group
        self._group: Group = group
        self._training = Training(self, group)
        self._writer = self._training.writer
        self._warned_of_trackers = False
        self._tracker_arguments: tuple[Any, Any] | None = None
        self._paddings: list[Padding] = []
        super().__init__(*args, **kwargs)
        if self.distributed_type != "NO":
            raise ConfigError(f"a peer is one process, so it can't use {self.distributed_type}")
        if self.split_batches:
            raise ConfigError(
                "split_batches needs a fixed number of processes. For steps of a fixed size, "
                "give the coordinator a target_weight"
            )

    # Preparing

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        self._training.prepared(self._optimizers, self._models, self._schedulers)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, AcceleratedOptimizer):
            optimizer = StandIn(optimizer, self._training.loop)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        return Loader(self._training, data_loader, prepared)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A checkpoint's leases tell which samples are left."""
        if isinstance(dataloader, Loader):
            return dataloader
        return super().skip_first_batches(dataloader, num_batches)

    def register_for_checkpointing(self, *objects: Any) -> None:
        super().register_for_checkpointing(*objects)
        self._training.registered.add(objects)

    # A step

    @property
    def global_step(self) -> int:
        self._training.find_place()
        return self._training.loop.progress.step

    def add_weight(self, weight: SupportsFloat) -> None:
        self._training.add_weight(float(weight))

    @contextlib.contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        self._training.allow_step()
        with super().accumulate(*models):
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(self._training.weighted(loss), **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """accelerate calls it before it clips. From then on `.grad` holds the group's gradient."""
        if self._training.is_idle:
            return
        if not self._training.loop.is_shared:
            super().unscale_gradients(optimizer)
        if self.sync_gradients:
            self._training.share()

    def _step(self, optimizer: Any, step: Callable[[], None], weight: SupportsFloat | None) -> None:
        if self.sync_gradients:
            self._training.step(optimizer, step, None if weight is None else float(weight))

    def end_training(self) -> None:
        self._training.finish()
        super().end_training()

    # Among the peers

    @property
    def num_processes(self) -> int:
        """The number of peers changes, and accelerate's own code would split the data by it."""
        return self._training.schedules.processes

    def gather(self, tensor: Any) -> Any:
        return self._gather(recursively_apply(torch.atleast_1d, tensor), trims=False)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return self._gather(recursively_apply(torch.atleast_1d, input_data), trims=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        """The other peers' sizes are known only in `gather`, so that does the padding."""
        recursively_apply(
            lambda t: self._paddings.append(Padding(t, dim, pad_index, pad_first)), tensor
        )
        del self._paddings[:-16]
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def combined(own: torch.Tensor) -> torch.Tensor:
            parts = self._training.parts_of("reduce", own.detach())
            total = torch.stack([part.to(own) for part in parts]).sum(0)
            return total / len(parts) if reduction == "mean" else total

        return recursively_apply(combined, tensor) if reduction != "none" else tensor

    def check_trigger(self) -> bool:
        own, self.flag_tensor = self.flag_tensor is not None and bool(self.flag_tensor), None
        if self._training.lateness.is_skipping:
            return False
        return any(self._group.gather("trigger", own).values())

    def wait_for_everyone(self) -> None:
        if not self._writer.is_writing:
            self._group.post("barrier", None)

    def _gather(self, data: Any, trims: bool) -> Any:
        if evaluation := self._training.evaluation:
            parts = evaluation.gather(data, trims)
        else:
            parts = self._training.parts_of("gather", data)
        return concatenated(data, parts, self._paddings)

    # Logging and saving

    @property
    def is_main_process(self) -> bool:
        self._training.join()
        return self._group.is_leader or self._writer.is_writing

    is_local_main_process = is_main_process

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*args, **kwargs) if self.is_main_process else None

    on_local_main_process = on_main_process

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._group.is_leader:  # It doesn't join for this, as `prepare` may be called again.
            super().print(*args, **kwargs)

    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        """They begin when the leader first needs them, so also on a peer that takes over."""
        self._tracker_arguments = args, kwargs

    def log(self, *args: Any, **kwargs: Any) -> None:
        training = self._training
        if not self._begin_trackers() or training.made_no_step or training.lateness.is_skipping:
            return
        if self.log_with and not (self.trackers or self._warned_of_trackers):
            self._warned_of_trackers = True
            log.warning(
                "this peer is the leader, and can't log. Call init_trackers() on every peer"
            )
        super().log(*args, **kwargs)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        self._begin_trackers()
        return super().get_tracker(name, unwrap)

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike):
            super().save(obj, f, *args, **kwargs)
            return
        with self._writing(os.path.dirname(f), os.path.basename(f), True) as writes:
            if writes:
                super().save(obj, f, *args, **kwargs)

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        with (
            self._writing(save_directory, "model") as writes,
            contextlib.ExitStack() as stack,
        ):
            if writes:
                stack.enter_context(self._group.shared_weights())
                super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        configuration = self.project_configuration
        numbered = configuration.automatic_checkpoint_naming
        folder = self.project_dir if numbered else output_dir
        with self._writing(folder, "state") as writes:
            if numbered and (last := last_number(folder)) is not None:  # Others write them too.
                configuration.iteration = last + 1
                output_dir = os.path.join(folder, "checkpoints", f"checkpoint_{last}")
            self._steps = self._training.loop.progress.step
            return super().save_state(output_dir, *args, **kwargs) if writes else output_dir

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        self._training.before_loading()
        super().load_state(*args, **kwargs)
        # DDP steps a scheduler once for each process, and a run's step sets its schedule.
        self._training.checkpoint_loaded(max(self._steps, self._position()))

    def _writing(self, *args: Any) -> contextlib.AbstractContextManager[bool]:
        self._training.join()
        return self._writer.writing(*args)

    def _begin_trackers(self) -> bool:
        if self.is_main_process and self._tracker_arguments:
            (args, kwargs), self._tracker_arguments = self._tracker_arguments, None
            super().init_trackers(*args, **kwargs)
        return self.is_main_process


def _options_in(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in _ACCELERATES_OWN}
