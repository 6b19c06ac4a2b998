"""Which leased batch the script's loop holds, and whether it has trained on that."""

from typing import Any

from gradnet.accelerate.weighing import Weighing
from gradnet.errors import ConfigError
from gradnet.frameworks.feed import Batch, Feed
from gradnet.frameworks.loop import GroupLoop
from gradnet.frameworks.window import Window


class Batches:
    """A *window* is the batches of one step. The loop holds one of them while a pass is open."""

    def __init__(self, loop: GroupLoop, weighing: Weighing) -> None:
        self.held: Batch | None = None
        self.is_used = False
        """Whether the loop has called `backward` for that batch."""
        self._factor = 1.0  # For its loss, since accelerate gives all batches one weight.
        self._loop, self._weighing = loop, weighing
        self._window = Window(loop)
        self._passed_over = False  # Any batch, since the last step.

    @property
    def ends_window(self) -> bool:
        return not (self._window and self.held and self.held.rows)

    def take_next(self, feed: Feed, accumulation: int) -> Any:
        return self._hold(*self._window.take(feed, accumulation))

    def take_padding(self, feed: Feed) -> Any:
        return self._hold(feed.padding(self._loop.group.wrapper, 0), 0.0)

    def check_backward(self) -> None:
        """Refuse a loss that may be of another batch than the one that the loop holds."""
        if not self.held or (self.is_used and self._passed_over):
            raise ConfigError(
                "gradnet can't tell which batch this loss is of. Train on each batch before taking "
                "the next, inside `for batch in loader` over the prepared loader. To weigh batches "
                "by tokens, call accelerator.add_weight(). For endless batches write "
                "`while True: yield from loader`, and not itertools.cycle"
            )

    def use(self, weight: float | None) -> None:
        """Count the batch towards the next step, by `weight` or else by its rows."""
        if self.held and not self.is_used:
            self.is_used = True
            self._weighing.use(self.held, weight, self._factor)

    def move_on(self) -> None:
        """The loop asks for another batch. If it hasn't used this one, nobody else is to."""
        self._passed_over |= not self.is_used
        self._factor = 0.0
        self.use(0.0)

    def stepped(self) -> None:
        self._passed_over = False

    def end_pass(self) -> None:
        if self.held and self.held.rows and not self.is_used:  # The script only looked at it.
            self._window.put_back(self.held)
        self.held = None

    def forget(self) -> None:
        """A checkpoint was loaded, which ends this peer's leases."""
        self._window.clear()

    def _hold(self, batch: Batch, factor: float) -> Any:
        self.held, self.is_used, self._factor = batch, False, factor
        return batch.data
