"""Where a peer says that it stands when it dials again."""

from dataclasses import replace

from gradnet.protocol.fields import Position
from gradnet.protocol.messages import Commit, Hello, Welcome
from gradnet.protocol.peer.results import Results


class HelloBuilder:
    """Begins with the peer's first `Hello`, and the `Welcome` that answered it."""

    def __init__(self, hello: Hello, welcome: Welcome) -> None:
        self.bound = False
        """The run has committed steps, so no other will do."""
        self._first = hello
        self._left: Welcome | None = None
        self._founder = hello.position, hello.from_step  # Where it stands until it is bound.
        if hello.from_step == "latest":  # Said again, it would skip what has committed since.
            self.loaded(Position(welcome.step, welcome.digest, welcome.data_position))
        self._last_commit: Commit | None = None

    def loaded(self, position: Position) -> None:
        self._founder = position, None

    def start_over(self, position: Position, welcome: Welcome) -> None:
        """Until the next `Welcome`, speak as a newcomer whose checkpoint is at `position`."""
        self.bound, self._left, self._last_commit = False, welcome, None
        self.loaded(position)

    def committed(self, commit: Commit) -> None:
        self.bound, self._last_commit = True, commit

    def again(self, welcome: Welcome, results: Results, trusted: bool) -> Hello:
        position, from_step = (results.held, None) if self.bound else self._founder
        last = self._last_commit  # It may stand at a step whose result it was never handed.
        commit = last if last and last.position == position else results.held_commit
        return replace(
            self._first,
            position=position,
            from_step=from_step,
            run_id="" if welcome is self._left else welcome.run_id,
            job=welcome.job.including(self._first.job),
            lineage=welcome.lineage,
            bound=self.bound,
            trusted=trusted,
            commit=commit if trusted else None,
            joined_at=welcome.joined_at,
        )
