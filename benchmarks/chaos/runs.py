"""The features that a run can have, and the runs that between them have most pairs."""

from typing import NamedTuple

TRAINERS = ("numpy", "torch", "diloco")
"""`gradnet.connect`, `DistributedOptimizer` and `DiLoCo`."""
CODECS = {"none": "none", "bf16": "bf16", "int8": "int8", "topk": "topk:0.1"}
SWITCHES = ("sharded", "leases", "target", "tls", "small", "local", "blocked")
TARGET_WEIGHT = 256


class Setup(NamedTuple):
    trainer: str = "numpy"
    codec: str = "none"
    sharded: bool = False
    leases: bool = False
    target: bool = False
    tls: bool = False
    small: bool = False
    """With no codec, such a gradient rides in the control messages."""
    local: bool = False
    """No relay stands between the processes, so they exchange through shared memory."""
    blocked: bool = False
    """In a sharded run, no dial reaches two of the peers: routes are reversed and relayed."""

    @property
    def hidden(self) -> int:
        return 64 if self.small else 2048

    @property
    def learning_rate(self) -> float:
        return 0.03 if self.small else 0.005


def compose(features: str) -> Setup:
    """The run with features such as `diloco+int8+tls`. Raises `ValueError`."""
    words = features.split("+")
    if unknown := [word for word in words if word not in (*TRAINERS, *CODECS, *SWITCHES)]:
        raise ValueError(f"{unknown[0]!r} is neither a run nor a feature")
    choices = []
    for kind in (TRAINERS, CODECS):
        chosen = [word for word in kind if word in words] or list(kind)[:1]
        if len(chosen) > 1:
            raise ValueError(f"a run can't have both {chosen[0]} and {chosen[1]}")
        choices += chosen
    if "blocked" in words and ("local" in words or "sharded" not in words):
        raise ValueError("blocked needs sharded, and doesn't go with local")
    trainer, codec = choices
    return Setup(trainer, codec, *(switch in words for switch in SWITCHES))


RUNS = {
    "inline": compose("numpy+leases+small"),
    "numpy-bf16": compose("numpy+bf16+sharded+leases"),
    "numpy-int8": compose("numpy+int8+sharded+target+tls"),
    "numpy-topk": compose("numpy+topk+leases+target"),
    "torch-exact": compose("torch+sharded+leases+target+tls"),
    "torch-bf16": compose("torch+bf16+target+tls"),
    "torch-int8": compose("torch+int8+leases"),
    "torch-topk": compose("torch+topk+sharded+tls"),
    "diloco-exact": compose("diloco+tls"),
    "diloco-bf16": compose("diloco+bf16+sharded+target"),
    "diloco-topk": compose("diloco+topk+leases"),
    "local-star": compose("torch+local+leases"),
    "local-shares": compose("torch+int8+sharded+local"),
    "blocked": compose("torch+sharded+blocked+leases+tls"),
    "everything": compose("diloco+int8+sharded+leases+target+tls"),
}


def setup_of(run: str) -> Setup:
    """`run` is a name, or features."""
    return RUNS.get(run) or compose(run)
