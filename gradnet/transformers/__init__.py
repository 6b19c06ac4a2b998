"""gradnet for Hugging Face's `Trainer`. `distribute` is the public interface.

trainer      the methods of `Trainer` that a peer overrides
training     one call of `train()`: its batches, steps and schedule
flow         when to log, evaluate, save and stop
history      the losses, counts and best metric so far, which a joining peer is given
evaluation   sharing out `Trainer`'s evaluation loop
site         what a site refuses, and how each of its ranks computes like a single peer
checkpoints  finding them, and loading those that a peer of another form has written
"""

from gradnet.frameworks import require

require("transformers")

from gradnet.transformers.trainer import distribute  # noqa: E402

__all__ = ["distribute"]
