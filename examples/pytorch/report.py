"""The last line of each example, by which you can see that all peers hold one model."""

import hashlib


def report(trainer, model, score):
    """`trainer` is whatever has the run's `global_step`."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy())
    print(f"done at step {trainer.global_step}: {score}, model {digest.hexdigest()[:12]}")
