"""One peer's training, from joining the group to the saved model."""

import contextlib
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from gradnet.errors import ConfigError, DataError, GradnetError, OutOfStepError, StateError
from gradnet.peer.arguments import check_joining
from gradnet.peer.inner import InnerPeer
from gradnet.peer.lease import Lease
from gradnet.peer.result import Result
from gradnet.settings.models import PeerConfig
from gradnet.train.batches import Batches, batches_for
from gradnet.train.recipe import Profile, Recipe
from gradnet.train.saved import Checkpoint, OutDirectory, untouched
from gradnet.train.state import JobState, Learner
from gradnet.train.trainer import DivergedError, Report
from gradnet.train.work import Work

log = logging.getLogger("gradnet.job")

OnStep = Callable[[Learner, Report], None]
Shield = Callable[[], AbstractContextManager[object]]


class Job:
    """Making one reads the checkpoint, if there is one.

    Args:
        shield: Gives a context that no signal interrupts. Anywhere else one may raise: the learner
            is then at a step boundary, and `train` saves it on the way out.
    """

    def __init__(self, work: Work, name: str, shield: Shield = contextlib.nullcontext) -> None:
        self._work = work
        self._name = name
        self._shield = shield
        self._profile = work.profile.to_bytes()
        self._out = OutDirectory(work.config.out) if work.config.out else None
        checkpoint = self._out.open() if self._out else None
        self._state = JobState(work, name, self._resumed(checkpoint))
        self._save_at = time.monotonic() + work.config.checkpoint_interval
        self._settled: tuple[Recipe, Batches] | None = None

    @property
    def learner(self) -> Learner:
        assert self._state.learner
        return self._state.learner

    @property
    def finished(self) -> bool:
        return bool(self._state.learner and self._state.learner.finished)

    def rehearse(self) -> None:
        """Raise what a group would run into if all its peers were like this one."""
        learner = self._state.learner
        if not learner:
            recipe = Recipe.agree({self._name: self._work.profile})
            learner = Learner(self._work, recipe, self._name)
        if self._out:
            self._out.check(learner.recipe)
        learner.add(np.arange(min(2, len(self._work.training))))

    def connect(self, config: PeerConfig) -> InnerPeer:
        position = self._state.learner.position if self._state.learner else None
        if position and self._out:
            log.info("resuming from %s, at step %d", self._out.checkpoint_path, position["step"])
        if self._work.config.data and not self._out:
            log.warning("without --out DIR, this peer won't save the model")
        facets = self._work.profile.facets
        joining = check_joining(config, self._state, None, position, self._profile, facets)
        try:
            return InnerPeer(joining)
        except OutOfStepError as error:
            if not (position and self._out):
                raise
            where = f"that is {self._out.checkpoint_path}, so choose another --out"
            raise OutOfStepError(f"{error}; {where}") from None

    def train(self, peer: InnerPeer, on_step: OnStep) -> None:
        """Train to the end, and save. If that is cut short, leave the run and save a checkpoint.

        A model that has diverged is never saved, so that it is in no later run's way.
        """
        try:
            self._train(peer, on_step)
        except DivergedError as error:
            raise self._diverged(error.sign) from error
        except BaseException:
            with self._shield():
                peer.close()  # First, so that the others needn't wait.
                if self._try_saving(wait=True) and self._out:
                    log.info(
                        "saved step %d in %s; the same command goes on from there",
                        self.learner.step,
                        self._out.checkpoint_path,
                    )
            raise
        self.save_model()
        if self._out:
            log.info("the model is in %s", self._out.model_path)

    def save_model(self) -> None:
        if sign := self.learner.divergence():
            raise self._diverged(sign)
        if sign := self.learner.rise(2):
            log.warning("training has made the model worse: %s; try a lower lr", sign)
        if self._out:
            with self._shield():
                self._out.save(self.learner.checkpoint(), model=True)

    def _diverged(self, sign: str) -> DivergedError:
        note = ""
        if self._out and (path := self._out.checkpoint_path).exists():
            note = f". Choose another --out as well: the earlier {path} goes on only with this lr"
        return DivergedError(sign, self._work.config.lr, note)

    def _resumed(self, checkpoint: Checkpoint | None) -> Learner | None:
        """A checkpoint that doesn't know this table may yet be that of the group it will join."""
        if not (checkpoint and self._out):
            return None
        whose = str(self._out.checkpoint_path)
        with untouched():
            if self._work.fingerprint in checkpoint.tables:
                return Learner.resume(self._work, checkpoint, self._name, whose)
            checkpoint.recipe.lasting(self._work.config.epochs).check(self._work.config, whose)
        return None

    def _train(self, peer: InnerPeer, on_step: OnStep) -> None:
        try:
            # Peers save before they leave, so one that finds them gone can't miss their checkpoint.
            self._take_if_finished()
            while not self.finished:
                self._apply(peer, self._step(peer), on_step)
                missed = peer.missed()
                while not self.finished and (result := next(missed, None)):
                    self._apply(peer, result, on_step)
        except OutOfStepError:
            if not self._take_if_finished():
                raise
        except StateError as error:
            if isinstance(error.__cause__, ConfigError | DataError):
                raise error.__cause__ from None
            raise

    def _take_if_finished(self) -> bool:
        checkpoint = self._out.open() if self._out else None
        if checkpoint:
            recipe = checkpoint.recipe.lasting(self._work.config.epochs)
            if checkpoint.progress[0] >= recipe.epochs * recipe.data.rows:
                self._state.learner = self._resumed(checkpoint) or self._state.learner
        if self.finished:
            log.info("the others have finished without this peer")
        return self.finished

    def _step(self, peer: InnerPeer) -> Result:
        if not self._state.learner and not peer.needs_state:
            log.info("%s has joined; training starts once the run has its start_peers", peer.name)
            profiles = {name: Profile.from_json(data) for name, data in peer.profiles().items()}
            if not peer.needs_state:  # A founder with a checkpoint may have come meanwhile.
                self._state.learner = Learner(self._work, Recipe.agree(profiles), self._name)
        if not self._state.learner or peer.needs_state:
            return peer.aggregate(None, weight=0)
        learner, batches = self.learner, self._batches(peer)
        used: list[Lease] = []
        samples = 0
        while len((batch := batches.next()).rows):
            if learner.add(batch.rows):
                used += batch.leases
                samples += len(batch.rows)
            else:
                peer.release(batch.leases, failed=True)
            if peer.ready(samples) and learner.trainer.ready:
                break
        gradients, weight, scalars = learner.trainer.hand_over()
        if not samples:
            return peer.aggregate(None, weight=0)
        weight *= batches.discount
        return peer.aggregate(gradients, weight=weight, scalars=scalars, leases=used)

    def _batches(self, peer: InnerPeer) -> Batches:
        recipe = self.learner.recipe
        if not self._settled or self._settled[0] is not recipe:
            if self._out:
                self._out.check(recipe)  # Before the training, whose outcome would have no place.
            if self._work.fingerprint not in recipe.tables:
                log.warning(
                    "the group began without %s, whose rows now count, but have no part in the "
                    "scaling or the epochs; a coordinator with --start-peers N waits for N tables",
                    self._work.training.source,
                )
                recipe.data.warn_of_new_categories(self._work.training)
            self._settled = recipe, batches_for(peer, self._work, recipe)
        return self._settled[1]

    def _apply(self, peer: InnerPeer, result: Result, on_step: OnStep) -> None:
        if not self._state.learner:
            return
        with self._shield():
            report = self.learner.apply(result, peer.position)
        if result.resynced:
            log.info("%s has taken the group's state at step %d", peer.name, result.step)
        elif not result.skipped:
            on_step(self.learner, report)
        if time.monotonic() >= self._save_at:
            with self._shield():
                self._try_saving(wait=False)
            self._save_at = time.monotonic() + self._work.config.checkpoint_interval

    def _try_saving(self, wait: bool) -> bool:
        """A failure is only logged: the disk may have room again by the next time."""
        learner = self._state.learner
        if not (self._out and learner and learner.step) or learner.divergence():
            return False
        try:
            self._out.save(learner.checkpoint(), wait=wait)
        except GradnetError as error:
            log.warning("no checkpoint was written: %s", error)
            return False
        return True
