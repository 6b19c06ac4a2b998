"""gradnet for Lightning. `GradnetStrategy` is the public interface.

strategy     the hooks by which Lightning makes a step, decides, logs and saves
fitting      one call of `fit()`: its batches, steps and schedulers
counters     keeping Lightning's counters at the run's
logs         the group's means of what `training_step` logs
validation   sharing out the validation batches
callbacks    the callbacks' state and folders, which peers have in common
"""

from gradnet.frameworks import require

require("lightning")

from gradnet.lightning.strategy import GradnetStrategy  # noqa: E402

__all__ = ["GradnetStrategy"]
