"""What `Trainer` knows of the run so far. All peers know the same, and a joiner is given it."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from gradnet.frameworks.loop import Outcome

_FIELDS = ("log_history", "best_metric", "best_global_step")


class History:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._losses = {"all": [0.0, 0], "recent": [0.0, 0]}  # Sums and counts.
        self._last_loss = float("nan")
        self._totals: dict[str, float] = {}

    def begin(self) -> None:
        """Any checkpoint has been loaded."""
        self._totals = {name: getattr(*place) for name, place in self._counters().items()}

    def add(self, outcome: Outcome) -> None:
        if "loss" in outcome.scalars:
            for losses in self._losses.values():
                losses[:] = losses[0] + outcome.scalars["loss"], losses[1] + 1
        for name in self._totals:
            self._totals[name] += outcome.scalars.get(f"{name}/weight", 0.0) * outcome.weight

    @property
    def mean_loss(self) -> float:
        total, count = self._losses["all"]
        return total / count if count else 0.0

    def take_recent_loss(self) -> float:
        """If no step since has had one, as on padding under DiLoCo, the last is repeated."""
        (total, count), self._losses["recent"] = self._losses["recent"], [0.0, 0]
        self._last_loss = total / count if count else self._last_loss
        return self._last_loss

    # Counts of tokens and operations. Trainer adds this peer's, and the group's sums replace those.

    def own_counts(self, weight: float) -> dict[str, float]:
        """As scalars, whose weighted mean times the step's weight is the group's sum."""
        trainer = self._trainer
        trainer.store_flos()
        own = {
            name: getattr(*place) - self._totals[name] for name, place in self._counters().items()
        }
        return {f"{name}/weight": count / weight for name, count in own.items() if count and weight}

    def show_totals(self) -> None:
        for name, (owner, attribute) in self._counters().items():
            self._totals[name] = total = round(self._totals[name])
            setattr(owner, attribute, float(total) if name == "flos" else total)
        if "trl_tokens" in self._totals:
            self._trainer._metrics["train"]["num_tokens"] = [self._totals["trl_tokens"]]

    def _counters(self) -> dict[str, tuple[Any, str]]:
        trainer, state = self._trainer, self._trainer.state
        counters = {"flos": (state, "total_flos"), "tokens": (state, "num_input_tokens_seen")}
        if hasattr(trainer, "_total_train_tokens"):
            counters["trl_tokens"] = trainer, "_total_train_tokens"
        return counters

    # For a joining peer

    def state_dict(self) -> dict[str, Any]:
        """As JSON, as in Trainer's own checkpoints."""
        state = {
            "state": {key: getattr(self._trainer.state, key) for key in _FIELDS},
            "callbacks": [
                [type(each).__name__, each.state()] for each in self._stateful_callbacks()
            ],
            "losses": self._losses,
            "totals": self._totals,
        }
        return {"json": json.dumps(state, default=str)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        given = json.loads(state["json"])
        vars(self._trainer.state).update(given["state"])
        self._losses, self._totals = given["losses"], self._totals | given["totals"]
        for own, (name, saved) in zip(self._stateful_callbacks(), given["callbacks"], strict=False):
            for key, value in (
                saved.get("attributes", {}).items() if name == type(own).__name__ else ()
            ):
                setattr(own, key, value)

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]


def complete_checkpoints(folder: str) -> dict[int, str]:
    """By step. Trainer writes its state last."""
    found = {}
    for path in Path(folder).glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(OSError, ValueError):
            json.loads(path.read_bytes())
            found[int(path.parent.name.removeprefix("checkpoint-"))] = str(path.parent)
    return found


def find_best_checkpoint(trainer: Any) -> bool:
    """Trainer notes its place only on the peer that writes. Returns whether this disk has it."""
    state = trainer.state
    found = complete_checkpoints(trainer.args.output_dir).get(state.best_global_step)
    noted = Path(state.best_model_checkpoint or "")  # After a resume it may be in another folder.
    if found or noted.name != f"checkpoint-{state.best_global_step}" or not noted.is_dir():
        state.best_model_checkpoint = found
    return state.best_model_checkpoint is not None
