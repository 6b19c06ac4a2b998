"""What a peer says of itself when it dials again."""

from dataclasses import replace

from gradnet.protocol import messages as m
from gradnet.protocol.fields import Position
from gradnet.protocol.peer.results import Results


class HelloBuilder:
    """Keeps track of which run and position the peer claims when it dials again."""

    def __init__(self, first: m.Hello, welcome: m.Welcome) -> None:
        self.tied_to_run = False
        """As in `Hello`."""
        self._first = first
        self._abandoned: m.Welcome | None = None
        self._last_commit: m.Commit | None = None
        self._claim_as_newcomer = first.position, first.from_step
        if first.from_step == "latest":  # Saying it again would skip what has committed since.
            self.loaded(Position(welcome.step, welcome.digest, welcome.data_position))

    def welcomed(self, welcome: m.Welcome) -> None:
        self.tied_to_run |= not welcome.founding

    def committed(self, commit: m.Commit) -> None:
        self.tied_to_run, self._last_commit = True, commit

    def loaded(self, position: Position) -> None:
        self._claim_as_newcomer = position, None

    def start_over(self, position: Position, welcome: m.Welcome) -> None:
        """Until the next `Welcome`, speak as a newcomer whose checkpoint is at `position`."""
        self.tied_to_run, self._abandoned, self._last_commit = False, welcome, None
        self.loaded(position)

    def build(self, welcome: m.Welcome, results: Results, state_in_sync: bool) -> m.Hello:
        position, from_step = (results.held, None) if self.tied_to_run else self._claim_as_newcomer
        last = self._last_commit  # A newcomer stands at a step whose result it never held.
        commit = last if last and last.position == position else results.held_commit
        return replace(
            self._first,
            position=position,
            from_step=from_step,
            run_id="" if welcome is self._abandoned else welcome.run_id,
            job=welcome.job.including(self._first.job),
            lineage=welcome.lineage,
            tied_to_run=self.tied_to_run,
            state_in_sync=state_in_sync,
            commit=commit if state_in_sync else None,
            joined_at=welcome.joined_at,
        )
