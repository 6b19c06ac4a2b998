"""Gives a site's gradients to rank 0's `Overlap`, each as soon as the site has reduced it."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from gradnet.tensors.layout import Array
from gradnet.tensors.torch_views import as_tensor
from gradnet.torch.overlap import Overlap
from gradnet.torch.site.cuts import cut_of, is_sharded
from gradnet.torch.site.ranks import Site
from gradnet.torch.staging import Staging

_TAG = 1

_relays: weakref.WeakKeyDictionary[torch.nn.Module, "_Relay"] = weakref.WeakKeyDictionary()


class ReducedGradients:
    def __init__(self, site: Site, overlap: Overlap) -> None:
        self._site, self._overlap = site, overlap
        self._order: dict[Tensor, None] = {}  # In which the backward pass has reached them.
        self._passes: Counter[Tensor] = Counter()
        self._final_pass = 0  # The one whose sharded gradients go to rank 0, if any.
        self._staging = Staging()
        self._collector = ThreadPoolExecutor(1, "gradnet-site")
        self._collecting: list[Future[None]] = []

    def accumulated(self, parameter: Tensor) -> None:
        """DDP has yet to reduce this parameter's gradient. FSDP2 has done so."""
        self._overlap.read_clocks(parameter)
        self._passes[parameter] += 1
        if not is_sharded(parameter):
            self._order[parameter] = None
        elif self._passes[parameter] == self._final_pass and parameter.grad is not None:
            arrays, wait = self._staging.begin_copies({(key := str(id(parameter))): parameter.grad})
            self._collecting.append(
                self._collector.submit(self._collect, parameter, arrays[key], wait)
            )
        elif not self._site.rank:
            self._overlap.add(parameter, None)

    def finish(self) -> None:
        """The backward passes are over. Wait for what is on its way to rank 0."""
        collecting, self._collecting, self._order = self._collecting, [], {}
        self._passes.clear()
        for each in collecting:
            each.result()

    def prepare(self) -> None:
        """Call it on every rank once `Overlap` has learnt from a step."""
        site, overlap = self._site, self._overlap
        if site.sharded:
            self._final_pass = site.channel.meet("a step", None, lambda _: overlap.final_pass)
        for model in site.replicated if overlap.final_pass else ():
            if model not in _relays:  # Not sooner: DDP takes one hook, and the script's goes first.
                _relays[model] = _Relay(model.process_group)
                with contextlib.suppress(RuntimeError):
                    model.register_comm_hook(_relays[model], _reduce)
            _relays[model].listener = weakref.WeakMethod(self._reduced)

    def _collect(self, parameter: Tensor, array: Array, wait: Callable[[], None] | None) -> None:
        if wait:
            wait()
        piece, cut = as_tensor(array), cut_of(parameter)
        wholes = self._site.channel.wires.collect([(piece, cut)], _TAG) if cut else [piece]
        if not self._site.rank:
            self._overlap.add(parameter, wholes[0])

    def _reduced(self, gradients: dict[Tensor, Tensor]) -> None:
        for parameter in list(self._order):
            if parameter in gradients:
                self._overlap.add(parameter, gradients[parameter])


class _Relay:
    """A DDP model keeps its hook for good, so the hook serves whichever wrapper it has."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.listener: Callable[[], Callable[[dict[Tensor, Tensor]], None] | None] = lambda: None

    def __reduce__(self) -> tuple[type["_Relay"], tuple[()]]:
        return _Relay, ()


# DDP allows only `GradBucket` as the annotation, which builds without torch.distributed lack.
def _reduce(relay: _Relay, bucket) -> torch.futures.Future[Tensor]:  # type: ignore[no-untyped-def]
    """The all-reduce that DDP makes without a hook, and so on the other ranks."""
    flat = bucket.buffer()
    gradients = {}
    if not flat.is_sparse:  # DDP lays each gradient out like its parameter.
        for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
            gradients[parameter] = view.as_strided(parameter.shape, parameter.stride())

    def tell(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        reduced = done.value()[0]
        if listener := relay.listener():
            listener(gradients)
        return reduced

    work = torch.distributed.all_reduce(
        flat.div_(relay.group.size()), group=relay.group, async_op=True
    )
    future: torch.futures.Future[Tensor] = work.get_future().then(tell)
    return future
