"""The loop in one process, on the joined batches. It uses nothing of gradnet."""

from typing import NamedTuple

import torch
from torch.func import functional_call

from tests.differential.habits import EVALUATION_INTERVAL, JOINER
from tests.differential.parts import SELDOM, Parts, batches_of


class Step(NamedTuple):
    """All that the reference is told of a step."""

    peers: list[str]
    """Whose batches it is made of."""
    turn: int
    unheard: list[str]
    """If the step is skipped: the peers that ran their batches, and so changed their buffers."""


class Reference:
    def __init__(self, habits):
        self._habits = habits
        self._parts = Parts(habits, seed=0)
        self._parts.schedule(self._parts.optimizers)
        self._own_buffers = {}  # By peer. They outlast a step only if that makes no update.
        self.steps = 0
        self.held_out_losses = {}
        """By step, and then by peer."""
        self._parts.prepare(0)

    def snapshot(self, peer):
        snapshot = self._parts.snapshot()
        snapshot["model"] |= self._own_buffers.get(peer, {})
        return snapshot

    def resume(self, saver):
        """A checkpoint holds the buffers of the peer that saved it, and no gradients."""
        self._parts.model.load_state_dict(self.snapshot(saver)["model"])
        self._parts.model.zero_grad()
        self._own_buffers = {}

    def train(self, step):
        habits, parts = self._habits, self._parts
        optimizers = parts.in_turn(parts.optimizers, step.turn)
        for peer in step.unheard:
            torch.cat(self._losses(peer)).sum().backward()
        parts.model.zero_grad(set_to_none=habits.zeroing != "to zeros")
        losses = {peer: own for peer in step.peers if len(own := self._usable_losses(peer))}
        if losses:
            joined = torch.cat(list(losses.values()))
            joined.mean().backward()
            self._join_buffers({peer: len(own) / len(joined) for peer, own in losses.items()})
            if habits.clipping:
                parts.clip(optimizers)
            for optimizer in optimizers:
                optimizer.step()
            parts.after_update()
        self.steps += 1
        self._move_schedulers(step.turn)
        if habits.evaluation and self.steps % EVALUATION_INTERVAL == 0:
            self._evaluate()
        parts.prepare(self.steps)

    def _losses(self, peer):
        """BatchNorm normalizes by each peer's own batch, so each has a forward pass of its own."""
        model, batches = self._parts.model, batches_of(self._habits, peer, self.steps)
        copies = {name: buffer.clone() for name, buffer in model.named_buffers()}
        buffers = self._own_buffers.setdefault(peer, copies)
        return [functional_call(model, buffers, (batch,)) for batch in batches]

    def _usable_losses(self, peer):
        losses, batches = self._losses(peer), batches_of(self._habits, peer, self.steps)
        kept = [losses[number] for number in usable(self._habits, batches)]
        return torch.cat(kept) if kept else []

    def _join_buffers(self, shares):
        for name, buffer in self._parts.model.named_buffers():
            values = {peer: self._own_buffers[peer][name] for peer in shares}
            if "running" in name:
                buffer.copy_(sum(shares[peer] * value for peer, value in values.items()))
            elif not buffer.is_floating_point():
                buffer.copy_(max(values.values()))  # That of a peer which has missed no step.
        self._own_buffers = {}

    def _move_schedulers(self, turn):
        scheduling = self._habits.scheduling
        if scheduling in ("by argument", "plateau"):
            return
        if "seldom" not in scheduling or self.steps % SELDOM == 0:
            for scheduler in self._parts.in_turn(self._parts.schedulers, turn):
                scheduler.step()

    def _evaluate(self):
        habits, parts = self._habits, self._parts
        peers = (*habits.founders, JOINER)
        losses = {peer: parts.evaluate(peer, self._own_buffers.get(peer, {})) for peer in peers}
        self.held_out_losses[self.steps] = losses
        if habits.scheduling == "plateau":
            for scheduler in parts.schedulers:
                scheduler.step(torch.cat([losses[peer] for peer in habits.founders]).mean())


def usable(habits, batches):
    """The numbers of the batches that count. An overflow spoils all that share its `.grad`."""
    finite = [number for number, batch in enumerate(batches) if not batch.overflows]
    apart = habits.accumulation == "accumulation_steps"
    return finite if apart or len(finite) == len(batches) else []
