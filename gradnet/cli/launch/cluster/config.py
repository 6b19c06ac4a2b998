"""The settings of `gradnet launch --ray`. A field's docstring is its help text."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from gradnet.settings.base import Settings
from gradnet.settings.values import Address, Duration, Listen, NonNegative, Pairs, Positive

_SMALLEST = 1e-4  # Ray counts in these.


def _ray_address(value: object) -> object:
    if value == "auto":
        return value
    if "://" in str(value):
        raise ValueError(
            "Ray's client and job URLs can't be used; run launch on a node of the cluster, "
            "with auto or the head's HOST:PORT"
        )
    try:
        return TypeAdapter(Listen).validate_python(value)
    except ValueError:
        raise ValueError("expected auto, or the head's HOST:PORT such as 10.0.0.1:6379") from None


def _divisible(amount: float) -> float:
    if 0 < amount < _SMALLEST or (amount > 1 and amount % 1):
        raise ValueError(f"Ray takes a whole number, or a fraction from {_SMALLEST} to 1")
    return amount


def _custom(resources: dict[str, float]) -> dict[str, float]:
    for name in resources.keys() & {"CPU", "GPU"}:
        raise ValueError(f"{name} has a setting of its own, --{name.lower()}s-per-worker")
    for name in resources.keys() & {"", "memory", "object_store_memory"}:
        raise ValueError(f"{name!r} is not a custom resource")
    return resources


_Amount = Annotated[NonNegative, AfterValidator(_divisible)]
_Custom = dict[str, Annotated[Positive, AfterValidator(_divisible)]]


class ClusterConfig(Settings):
    """Where on a Ray cluster the workers go."""

    ray: Annotated[Address | Literal["auto"], BeforeValidator(_ray_address)] | None = None
    """Run on the Ray cluster of which this machine is a node: auto, or its head's address. The
    other Ray settings need it."""
    cpus_per_worker: _Amount = 1
    """The CPUs that each worker reserves, and the threads that it gets."""
    gpus_per_worker: _Amount = 0
    """The GPUs that each worker reserves. A fraction shares one."""
    resources_per_worker: Annotated[_Custom, Pairs, AfterValidator(_custom)] = Field(
        default_factory=dict
    )
    """The custom resources that each worker reserves, as TPU=4,ssd=1."""
    placement_timeout: Duration = 300.0
    """How long a worker may wait for room on the cluster."""

    @property
    def demand(self) -> dict[str, float]:
        """What one worker reserves, under Ray's names."""
        standard = {"CPU": self.cpus_per_worker, "GPU": self.gpus_per_worker}
        return {name: n for name, n in (standard | self.resources_per_worker).items() if n}
