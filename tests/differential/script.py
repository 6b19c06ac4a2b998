"""The loop as a user writes it for gradnet. Each peer runs one `Script`."""

import contextlib
import io
import itertools

import torch

from gradnet.torch import DistributedOptimizer
from tests.differential.habits import EVALUATION_INTERVAL
from tests.differential.parts import MAX_NORM, SELDOM, Parts, batches_of


class Script:
    def __init__(self, habits, url, name, seed, first_step):
        self.habits, self.name = habits, name
        self.parts = parts = Parts(habits, seed)
        self.optimizer = optimizer = DistributedOptimizer(
            parts.optimizers,
            parts.model,
            url,
            name=name,
            max_grad_norm=MAX_NORM if habits.clipping == "max_grad_norm" else None,
            accumulation_steps=2 if habits.accumulation == "accumulation_steps" else 1,
        )
        parts.schedule([optimizer] if habits.schedules_wrapper else parts.optimizers)
        scale = 2.0 ** (4 + ord(name[0]) % 7)
        self._scaler = torch.GradScaler(
            "cpu", scale, growth_interval=3, enabled=bool(habits.scaler)
        )
        self._saved = {"model": parts.model, "optimizer": optimizer, "scaler": self._scaler}
        schedulers = {f"scheduler{number}": s for number, s in enumerate(parts.schedulers)}
        if habits.scheduling.startswith("untracked"):
            self._saved |= schedulers
        else:
            optimizer.track(**schedulers)
        if parts.average:
            optimizer.track(average=parts.average)
        if habits.hook:
            optimizer.register_step_post_hook(parts.after_update)
        self.turns = {}
        """The turn of the last call that began with so many steps done."""
        self.averages = {}
        """The group's held-out loss, by step."""
        self._evaluated_at = first_step
        self._order = itertools.cycle([0, 1])
        self._micro_batch = 0

    @property
    def step(self):
        return self.optimizer.global_step

    def save(self):
        file = io.BytesIO()
        torch.save({name: thing.state_dict() for name, thing in self._saved.items()}, file)
        return file.getvalue()

    def load(self, checkpoint):
        saved = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for name, thing in self._saved.items():
            thing.load_state_dict(saved[name])

    def train(self):
        """One round of the loop, with one call of `step`."""
        habits, parts, optimizer, before = self.habits, self.parts, self.optimizer, self.step
        turn = next(self._order) if habits.turns == "in the loop's order" else before % 2
        self.turns[before] = turn if habits.turns else 0
        parts.prepare(before)
        if habits.zeroing == "before the pass":
            (parts.optimizers[turn] if habits.turns else optimizer).zero_grad()
        self._update(turn, self._backward())
        if habits.zeroing == "model":
            parts.model.zero_grad()
        elif habits.zeroing != "before the pass":
            optimizer.zero_grad(set_to_none=habits.zeroing != "to zeros")
        moved = self.step > before
        self._micro_batch = 0 if moved else (self._micro_batch + 1) % habits.micro_batches
        if self._steps_scheduler(moved):
            for scheduler in parts.in_turn(parts.schedulers, turn):
                scheduler.step()
        if moved:
            self.evaluate()

    def evaluate(self):
        """Do so if it is due."""
        how, optimizer, step = self.habits.evaluation, self.optimizer, self.step
        if not how or step % EVALUATION_INTERVAL or step == self._evaluated_at:
            return
        self._evaluated_at = step
        with optimizer.away() if "away" in how else contextlib.nullcontext():
            losses = self.parts.evaluate(self.name)
            if "average" in how:
                means = optimizer.average({"loss": losses.mean()}, weight=len(losses))
                self.averages[step] = means["loss"]
        if self.habits.scheduling == "plateau":
            for scheduler in self.parts.schedulers:
                scheduler.step(self.averages[step])

    def _backward(self):
        """Returns the keywords that give the step its weight."""
        batches = batches_of(self.habits, self.name, self.step)
        if self.habits.accumulation == "accumulation_steps":
            batches = [batches[self._micro_batch]]
        total = sum(batch.size for batch in batches)
        if self.habits.overlap:  # Weights are ragged, so they can't be guessed.
            self.optimizer.add_weight(total)
        for batch in batches:
            self._scaler.scale(self.parts.model(batch).sum() / total).backward()
            if self.habits.accumulation == "add_weight" and not self.habits.overlap:
                self.optimizer.add_weight(batch.size)
        return {} if self.habits.accumulation == "add_weight" else {"weight": total}

    def _update(self, turn, keywords):
        habits, parts, optimizer = self.habits, self.parts, self.optimizer
        if habits.scaler == "unscaled first":
            self._scaler.unscale_(optimizer)
        if habits.synchronizes:
            if optimizer.synchronize(**keywords):
                parts.clip([optimizer])
            keywords = {}
        elif habits.clipping == "local":
            torch.nn.utils.clip_grad_norm_(parts.model.parameters(), MAX_NORM / 10)
        if habits.turns:
            keywords["only"] = parts.optimizers[turn]
        self._scaler.step(optimizer, **keywords)
        self._scaler.update()

    def _steps_scheduler(self, moved):
        match self.habits.scheduling:
            case "tracked":
                return True
            case "untracked":
                return moved or self.habits.accumulation != "accumulation_steps"
            case "tracked, seldom" | "untracked, seldom":
                return moved and self.step % SELDOM == 0
        return False
