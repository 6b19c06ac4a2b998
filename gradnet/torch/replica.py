"""All that a joiner needs of a model and its optimizer. This is the peer's `state`."""

from collections.abc import Callable, Mapping
from typing import Any

import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from gradnet.errors import ConfigError, StateError
from gradnet.torch.buffers import ModelBuffers
from gradnet.torch.extra_state import extra_state_of, load_extra_state
from gradnet.torch.fragments import WHOLE, Fragment
from gradnet.torch.hyper import hyper_of, set_hyper, settings_in
from gradnet.torch.names import plain_name
from gradnet.torch.optimizer_list import OptimizerList, Turn, members_of, parameters_of
from gradnet.torch.outside_steps import stepping_for_the_group
from gradnet.torch.site.cuts import Cut, local
from gradnet.torch.site.ranks import Site
from gradnet.torch.slots import compared_slots_of, load_slots, slots_of
from gradnet.torch.staging import wait_for_devices
from gradnet.torch.tracked import Tracked


class Replica:
    def __init__(
        self, optimizer: Optimizer, model: nn.Module, tracked: Tracked, site: Site
    ) -> None:
        self.site = site
        self.optimizer = optimizer
        self.tracked = tracked
        self.sat_out = [0] * len(members_of(optimizer))
        """For each optimizer, in how many steps it was another's turn."""
        self.parameters: dict[str, Tensor] = {}
        """Frozen ones too, as they may be unfrozen."""
        self.structure = ""
        """A hash of the parameters' names, shapes and groups. It is equal on peers that fit."""
        self.sparse_tables: list[str] = []
        """The weights of the embeddings that give sparse gradients."""
        self.model = model
        self._trained: list[dict[str, Tensor]] = []  # By optimizer.
        self._scanned: object = None
        self.buffers = ModelBuffers(model)
        self._scan()
        # A script module refuses this method, but its `load_state_dict` does run such hooks.
        register = nn.Module.register_load_state_dict_post_hook
        self._hooks = [register(model, ModelHook(self.buffers.adopt))]  # type: ignore[no-untyped-call]

    def unhook(self) -> None:
        """Leave the model as it was found."""
        for hook in self._hooks:
            hook.remove()

    @property
    def outdated(self) -> bool:
        """Whether the model has other layers, or the optimizer other groups, than at `refresh`."""
        return self._outline(dict(self.model.named_parameters())) != self._scanned

    def refresh(self) -> None:
        self._scan()

    def put_buffers_to_the_vote(self) -> None:
        self.buffers.put_floats_to_the_vote()
        self._scan()  # They travel under other names from now on.

    def update(self, turn: Turn = -1, arguments: Mapping[str, Any] | None = None) -> None:
        """Let the optimizers whose `turn` it is step on what is in `.grad`."""
        whose = {"turn": turn} if isinstance(self.optimizer, OptimizerList) else {}
        with stepping_for_the_group():
            self.optimizer.step(**whose, **arguments or {})  # type: ignore[call-overload]

    def count_turn(self, turn: Turn) -> None:
        self.sat_out = [n if turn >> i & 1 else n + 1 for i, n in enumerate(self.sat_out)]

    def trained(self, turn: Turn = -1) -> dict[str, Tensor]:
        """The parameters of the optimizers whose `turn` it is."""
        chosen = (each for index, each in enumerate(self._trained) if turn >> index & 1)
        return {name: parameter for each in chosen for name, parameter in each.items()}

    def fragment_in(self, step: int) -> Fragment:
        """The part of the parameters that the run's `step` exchanges."""
        return WHOLE

    def cuts(self, fragment: Fragment) -> dict[str, Cut]:
        return fragment.cuts(self.parameters) if self.site.sharded else {}

    def kind(self) -> dict[str, str]:
        kinds = " and ".join(type(member).__name__ for member in members_of(self.optimizer))
        return {"the wrapper": "DistributedOptimizer", "the optimizer": kinds}

    def facets(self) -> dict[str, str]:
        """What tells this job from another, if the user has named neither.

        They must be the same on every machine and at every step. So the settings come from the
        optimizer's `defaults`: schedulers and checkpoints change only its parameter groups.
        """
        shapes = sorted((name, tuple(tensor.shape)) for name, tensor in self.parameters.items())
        count = sum(tensor.numel() for tensor in self.parameters.values())
        facets = self.kind() | {"the model": f"{count:,} parameters in layout {_hash(shapes)}"}
        members = members_of(self.optimizer)
        for number, member in enumerate(members, 1):
            whose = f"optimizer {number}'s" if len(members) > 1 else "the optimizer's"
            for key, value in settings_in(member.defaults).items():
                # Six digits are the same whether a rate is a float or a float32 tensor.
                numbers = value if isinstance(value, tuple) else (value,)
                shown = (f"{n:g}" if type(n) in (int, float) else repr(n) for n in numbers)
                facets[f"{whose} {key}"] = ", ".join(shown)
        return facets

    def state_dict(self) -> dict[str, Any]:
        return self._compared_state() | {
            "optimizer": slots_of(self.optimizer),
            "hyper": hyper_of(self.optimizer),
            "tracked": self.tracked.state_dict(),
            "untracked": self.tracked.untracked.state_dict(),
            "extra_state": extra_state_of(self.model),
            "sat_out": self.sat_out,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        set_hyper(self.optimizer, state["hyper"])
        for name, parameter in self.parameters.items():
            # Into its `.data`, since the loop may hold a graph on it.
            local(parameter).data.copy_(local(state["parameters"][name]))
        self.buffers.apply({}, state["buffers"])
        load_slots(self.optimizer, state["optimizer"])
        self.tracked.load_state_dict(state["tracked"])
        self.tracked.untracked.load_state_dict(state["untracked"])
        load_extra_state(self.model, state["extra_state"])
        self.sat_out = state["sat_out"]
        # This is the peer's thread, with its own stream.
        wait_for_devices(self.parameters.values())

    def _compared_state(self) -> dict[str, Any]:
        """What must not drift. A commit carries the hyperparameters, and loss scales may differ."""
        return {
            "build": self._build(),
            "parameters": self.parameters,
            "buffers": self.buffers.agreed,
            "optimizer": compared_slots_of(self.optimizer),
        }

    def _outline(self, parameters: Mapping[str, Tensor]) -> object:
        groups = [[id(p) for p in group["params"]] for group in self.optimizer.param_groups]
        return groups, [(name, id(p), p.shape, p.dtype) for name, p in parameters.items()]

    def _scan(self) -> None:
        parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        if not self._scanned and any(map(nn.parameter.is_lazy, parameters.values())):
            raise ConfigError("the model has lazy parameters; run one batch through it first")
        known = set(parameters.values())
        others = (p for p in parameters_of(self.optimizer) if p not in known)
        named = {plain_name(name): parameter for name, parameter in parameters.items()}
        self.parameters = named | {f"(outside the model) {n}": p for n, p in enumerate(others)}
        optimized = [set(parameters_of(member)) for member in members_of(self.optimizer)]
        self._trained = [{n: p for n, p in self.parameters.items() if p in s} for s in optimized]
        modules = self.model.modules()
        tables = {getattr(m, "weight", None) for m in modules if getattr(m, "sparse", 0) is True}
        for member, own in zip(members_of(self.optimizer), optimized, strict=True):
            tables |= own if isinstance(member, SparseAdam) else set()
        self.sparse_tables = [name for name, p in self.parameters.items() if p in tables]
        self.buffers.rescan()
        words = sorted(self._parameters_in_words().items()), sorted(self.buffers.tensor_names)
        self._scanned, self.structure = self._outline(parameters), _hash(words)

    def _parameters_in_words(self) -> dict[str, str]:
        """An optimizer's state is keyed by position, so the order within each group counts."""
        words = {f"parameter {n!r}": f"{p.dtype} {(*p.shape,)}" for n, p in self.parameters.items()}
        names = {parameter: name for name, parameter in self.parameters.items()}
        for number, group in enumerate(self.optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                words[f"entry {place} of parameter group {number}"] = repr(names[parameter])
        return words

    def _build(self) -> dict[str, str]:
        """What must match before a state is loaded."""
        buffers = {f"buffer {name!r}": "there" for name in self.buffers.agreed}
        return self.kind() | self._parameters_in_words() | buffers

    def _check(self, state: object) -> None:
        if not isinstance(state, Mapping) or "build" not in state:
            raise StateError("the run's peers aren't PyTorch optimizers")
        ours, theirs = self._build(), state["build"]
        for what in theirs | ours:
            if (here := ours.get(what, "missing")) != (there := theirs.get(what, "missing")):
                raise StateError(
                    f"{what} is {here} on this peer, but {there} in the run. Before its next step, "
                    "give this peer the layers and parameter groups that the others have now"
                )


class ModelHook:
    """Calls `work`. A copy of the model, as for a moving average, gets a hook that does nothing."""

    def __init__(self, work: Callable[[], object] | None = None) -> None:
        self._work = work

    def __call__(self, *_: object) -> None:
        if self._work:
            self._work()

    def __reduce__(self) -> tuple[type["ModelHook"], tuple[()]]:
        return ModelHook, ()


def _hash(plain: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(plain).encode())[:8]
