"""A replica's membership of a run: what it has to hand in, and the results that it gets."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradnet.errors import OtherJobError, StateError
from gradnet.peer.arguments import ConnectArguments, FromStep, check_aggregate, check_connect
from gradnet.peer.inner import InnerPeer, note_of
from gradnet.peer.lease import Lease
from gradnet.peer.options import peer_config
from gradnet.peer.result import Result
from gradnet.protocol.jobs import Job
from gradnet.settings.models import PeerConfig
from gradnet.tensors.layout import Array
from gradnet.tensors.state import flatten_state, pack_state, unpack_state
from gradnet.tensors.tree import NonGradient
from gradnet.torch.batches import LentBatches
from gradnet.torch.replica import Replica
from gradnet.torch.staging import Staging

log = logging.getLogger("gradnet.torch")


class Update(NamedTuple):
    """A result, as an optimizer needs it."""

    result: Result
    tensors: dict[str, Array | None]
    note: dict[str, Any]
    """The first contributor's learning rates and the like. Empty if the result is skipped."""


class Session:
    """A wrapper's peer, and the batches that it has yet to hand in.

    `earlier_jobs` are those of this program's wrappers that the new one may be replacing.
    """

    def __init__(
        self, replica: Replica, url: str | None, options: dict[str, Any], earlier_jobs: list[Job]
    ) -> None:
        self._replica = replica
        self._staging = Staging()
        self._facets = replica.facets()
        settings = {key: value for key, value in options.items() if key != "from_step"}
        arguments = self._arguments(peer_config(url, **settings), options.get("from_step"))
        self._config = arguments.config.model_copy(update={"name": arguments.hello.name})
        self._from_step = arguments.hello.from_step
        self._announced = False
        self._trained_elsewhere = _has_stepped(replica)
        """The optimizer was loaded or trained before it was wrapped, so it has no position."""
        self.under_earlier_job = False
        """It has joined under an earlier wrapper's job, and must `rejoin` before its first step."""
        self._join_first(arguments, earlier_jobs)
        self.lent = LentBatches(lambda: self.peer)
        self.exchanged = False  # It has taken part in a step.
        self.batches, self.weight = 0, 0.0  # Added since the last exchange.
        self._scalars: dict[str, tuple[float, float]] = {}  # Weighted sum, and weight.

    def announce_run(self) -> None:
        """Call it with each batch. By the first one, any checkpoint has been loaded."""
        if not self._announced:
            self._announced = True
            self.peer.announce_run()

    def add_work(self, weight: float, leases: list[Lease], scalars: dict[str, float]) -> None:
        self._replica.buffers.begin_training()
        self.batches += 1
        self.weight += weight
        self.lent.trained(leases)
        for name, value in scalars.items() if weight else ():
            total, counted = self._scalars.get(name, (0.0, 0.0))
            self._scalars[name] = (total + weight * value, counted + weight)

    def ready(self, batches: int) -> bool:
        """Report the weight so far. True once there are `batches`, and any `target_weight`."""
        if self.batches >= batches and not self.peer.has_target:
            return True
        return (self.peer.ready(self.weight) and self.batches >= batches) or not self.peer.current

    def exchange(self, tensors: Mapping[str, Tensor | None], note: dict[str, Any]) -> Update:
        """Hand in what was added, as `tensors`, and return the next result."""
        gradients, self.exchanged = None, True
        if self.batches:
            moves, others = self._replica.buffers.changes()
            if not self.weight:  # It counts for nothing, and may not even be finite.
                tensors, moves, others = {}, dict.fromkeys(moves, NonGradient(None)), {}
            arrays = dict.fromkeys(self._replica.parameters) | self._staging.arrays(tensors)
            gradients, note = {"parameters": arrays, "buffers": moves}, note | {"buffers": others}
        scalars = {name: total / counted for name, (total, counted) in self._scalars.items()}
        arguments = check_aggregate(gradients, self.weight, scalars, self.lent.hand_in(), None)
        self.discard_work()
        packed, bound = pack_state(flatten_state(note)).tobytes(), note.get("max_grad_norm") or inf
        return self._unpack(self.peer.hand_in(arguments._replace(note=packed, clip_norm=bound)))

    def resume_round(self, batches: int, weight: float) -> None:
        self.batches, self.weight = batches, weight

    def missed(self) -> Iterator[Update]:
        return map(self._unpack, self.peer.missed())

    def discard_work(self) -> None:
        """Forget what was added."""
        self.lent.discard_trained()
        self.batches, self.weight, self._scalars = 0, 0.0, {}

    def close(self) -> None:
        self._replica.unhook()
        self.peer.close()

    def rejoin(self) -> None:
        """Leave and join, before any step. If nobody else is there, that begins a new run."""
        self.peer.close()
        self._join(self._arguments(self._config, self._from_step))
        self.under_earlier_job = False

    def resume(self, position: Mapping[str, Any]) -> None:
        """Join again, as the holder of a checkpoint."""
        ours, self._trained_elsewhere = self.peer.position, False
        if all(position.get(key) == ours[key] for key in ("step", "digest", "data")):
            return
        self.discard_work()
        self.lent.forget()
        if self._config.listen:  # Free the port first, by way of a peer that doesn't listen.
            dialling = self._config.model_copy(update={"listen": None, "advertise": None})
            self._take_over(dialling, position)
        self._take_over(self._config, position)

    def _take_over(self, config: PeerConfig, position: Mapping[str, Any]) -> None:
        """Join before leaving. In between, step 1 could commit and the checkpoint be refused."""
        arguments = self._arguments(config, position=position)
        # The old peer leaves even if the run refuses the checkpoint: the model has changed.
        with self.peer:
            self._join(arguments._replace(hello=replace(arguments.hello, succeeds=self._instance)))

    def _arguments(
        self,
        config: PeerConfig,
        from_step: FromStep = None,
        position: Mapping[str, Any] | None = None,
    ) -> ConnectArguments:
        arguments = check_connect(config, self._replica, from_step, position, facets=self._facets)
        return arguments._replace(quiet=True)

    def _join_first(self, arguments: ConnectArguments, earlier_jobs: list[Job]) -> None:
        """A notebook's cell may be run again with other settings.

        The earlier wrapper then still holds the run, until the cell has assigned its variables.
        Only the first step can tell whether that wrapper is gone.
        """
        try:
            self._join(arguments)
        except OtherJobError:
            for job in earlier_jobs if arguments.hello.job.derived else ():
                with contextlib.suppress(OtherJobError):
                    self._join(arguments._replace(hello=replace(arguments.hello, job=job)))
                    self.under_earlier_job = True
                    return
            raise

    def _join(self, arguments: ConnectArguments) -> None:
        self.peer = InnerPeer(arguments)
        self.job: Job = arguments.hello.job
        self._announced = False
        self._instance: str = arguments.hello.instance

    def _unpack(self, result: Result) -> Update:
        if self._trained_elsewhere and result.resynced and result.step:
            log.warning(
                "%s had been trained before it was wrapped, and now has the state of step %d of "
                "run %s instead. To have a checkpoint resumed or refused, load it after wrapping",
                *(self.peer.name, result.step, self.peer.run_id),
            )
        self._trained_elsewhere = False
        if result.skipped:
            self._replica.buffers.restore()
            return Update(result, {}, {})
        if not (packed := note_of(result)):
            raise StateError(
                f"step {result.step} was made by a peer that isn't a PyTorch optimizer"
            )
        note = unpack_state(np.frombuffer(packed, np.uint8).copy())
        self._replica.buffers.apply(result.gradients.get("buffers", {}), note["buffers"])
        return Update(result, result.gradients["parameters"], note)


def _has_stepped(replica: Replica) -> bool:
    """Some optimizers, such as Adagrad, have a state before their first step."""
    return any(state and state.get("step", 1) for state in replica.optimizer.state.values())
