"""What peers' callbacks have in common: their state, such as the best score, and their folders."""

import os
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from gradnet.frameworks.group import Group
from gradnet.tensors.state import can_be_sent

_LOGGED = "(callback metrics)"
_FOLDERS = "(folders)"
_AGREED = "(agreed on folders)"


class SharedCallbacks:
    """A checkpoint's folder is by default in the logger's, whose version each peer would choose."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        checkpoints = [each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)]
        self._unplaced = [each for each in checkpoints if each.dirpath is None]
        self._unnumbered = [
            each for each in trainer.loggers if vars(each).get("_version", 0) is None
        ]
        self._agreed = False

    def joined(self) -> None:
        """A logger that begins later, when its peer takes over, must choose its version then."""
        trainer = self._trainer
        if not self._group.is_leader:
            for logger in self._unnumbered:
                logger._version = None
            if trainer.progress_bar_callback:
                trainer.progress_bar_callback.disable()
        if not self._group.site_is_leader:
            return
        for logger in trainer.loggers:
            getattr(logger, "experiment", None)  # Reading it begins the logger's run.
        for callback in self._unplaced:  # Only now does a logger such as W&B's know its version.
            callback.dirpath = None
            callback.setup(trainer, trainer.lightning_module, "fit")

    def agree_on_folders(self) -> None:
        """Call it after each step. All who began the run take part in its first exchange."""
        if not self._agreed and self._group.can_meet:
            self._agreed = True
            if self._unplaced:
                self._place(self._trainer.strategy.broadcast(self._folders()))

    def state_dict(self) -> dict[str, Any]:
        states = {each.state_key: each.state_dict() for each in self._trainer.callbacks}
        states |= {key: module.state_dict() for key, module in self._modules().items()}
        states |= {_LOGGED: dict(self._trainer.callback_metrics), _FOLDERS: self._folders()}
        sendable = {key: state for key, state in states.items() if state and can_be_sent(state)}
        return sendable | {_AGREED: self._agreed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._place(state.get(_FOLDERS, []))
        self._agreed = state[_AGREED]
        self._trainer.callback_metrics.update(state.get(_LOGGED, {}))
        for key, module in self._modules().items():
            if key in state:
                module.load_state_dict(state[key])
        for callback in self._trainer.callbacks:
            if given := state.get(callback.state_key):
                if isinstance(callback, ModelCheckpoint):
                    given = _moved(given, given["dirpath"], callback.dirpath)
                callback.load_state_dict(given)

    def _modules(self) -> dict[str, nn.Module]:
        """Such as a moving average of the model, which is in no callback's `state_dict()`."""
        return {
            f"{callback.state_key}.{name}": value
            for callback in self._trainer.callbacks
            for name, value in vars(callback).items()
            if isinstance(value, nn.Module) and value is not self._trainer.lightning_module
        }

    def _folders(self) -> list[str]:
        return [
            os.path.relpath(each.dirpath, self._root) for each in self._unplaced if self._is_local
        ]

    def _place(self, folders: list[str]) -> None:
        for callback, folder in zip(self._unplaced, folders, strict=False):
            if not (os.path.isabs(folder) or ".." in folder):  # Another peer has named it.
                callback.dirpath = os.path.join(self._root, folder)

    @property
    def _root(self) -> str:
        loggers = self._trainer.loggers
        return str(
            loggers[0].save_dir
            if loggers and loggers[0].save_dir
            else self._trainer.default_root_dir
        )

    @property
    def _is_local(self) -> bool:
        return "://" not in self._root


def _moved(value: Any, theirs: str, ours: str) -> Any:
    """`value`, with another peer's paths in `theirs` as paths in `ours`."""
    if isinstance(value, dict):
        return {_moved(k, theirs, ours): _moved(v, theirs, ours) for k, v in value.items()}
    if isinstance(value, str) and value.startswith(theirs) and ".." not in value[len(theirs) :]:
        return ours + value[len(theirs) :]
    return value
