"""What tells one training job from another, where the user has named neither."""

import xxhash

from gradnet.torch.hyper import settings_in
from gradnet.torch.replica import Replica


def facets_of(replica: Replica) -> dict[str, str]:
    """Only what is the same on every machine, at every step, and after loading a checkpoint.

    So the settings are those that the optimizer was made with: schedulers and checkpoints change
    its parameter groups, and leave its `defaults` alone.
    """
    shapes = sorted((name, tuple(tensor.shape)) for name, tensor in replica.parameters.items())
    count = sum(tensor.numel() for tensor in replica.parameters.values())
    layout = xxhash.xxh3_64_hexdigest(repr(shapes).encode())[:8]
    facets = replica.kind() | {"the model": f"{count:,} parameters in layout {layout}"}
    for key, value in settings_in(replica.optimizer.defaults).items():
        # Six digits are the same whether a rate is a float or a float32 tensor.
        numbers = value if isinstance(value, tuple) else (value,)
        shown = (f"{n:g}" if type(n) in (int, float) else repr(n) for n in numbers)
        facets[f"the optimizer's {key}"] = ", ".join(shown)
    return facets
