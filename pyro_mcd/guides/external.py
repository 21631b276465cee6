"""Running someone else's guide, such as Pyro's `AutoNormal`, without global state."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.guides.fitted import FittedGuide, Sampler


class ExternalGuide(FittedGuide):
    """Gives `inner` a parameter store of its own, so that it shares none with other guides."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        super().__init__()
        # In a tuple: as a submodule, a PyroModule would have its parameters renamed or copied.
        self._inner = (inner,)
        self.example: tuple[Any, ...] = ()  # Arguments to call it with, to draw weights.
        self._store: dict[str, Any] = {"params": {}, "constraints": {}}
        self._outside_store: Tensors = {}  # Those of our own guides, where it has some as parts.

    def prepare(self, *example: Any) -> None:
        """Call it once, since Pyro's guides make their parameters on first use."""
        self.example = example
        with poutine.block(), poutine.trace(param_only=True) as tracer:
            self(*example)
        self._outside_store = {
            name: site["value"].unconstrained()
            for name, site in tracer.trace.nodes.items()
            if name not in self._store["params"]
        }

    @property
    def inner(self) -> Callable[..., Any]:
        return self._inner[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with pyro.get_param_store().scope(self._store):
            result = self.inner(*args, **kwargs)
        for leaf in self._store["params"].values():
            leaf.unconstrained = weakref.ref(leaf)  # SVI needs this, and the scope removes it.
        return result

    def own_store(self) -> Any:
        """A context in which `inner` has its parameters, and whatever is added is thrown away."""
        return pyro.get_param_store().scope({key: dict(each) for key, each in self._store.items()})

    def __getstate__(self) -> dict[str, Any]:
        for leaf in self._store["params"].values():
            vars(leaf).pop("unconstrained", None)
        return super().__getstate__()

    def sampler(self, sites: Sequence[str], count: int, seed: int) -> Sampler:
        device = self.example[1].device

        def draw(draws: range) -> list[Tensor]:
            with torch.no_grad(), poutine.block(), seeded(spawn_seed(seed, draws.start), device):
                traces = (poutine.trace(self).get_trace(*self.example).nodes for _ in draws)
                values = [[nodes[site]["value"].detach() for site in sites] for nodes in traces]
            return [torch.stack(each) for each in zip(*values, strict=True)]

        return draw

    def saved_form(self) -> tuple[Plain, Tensors]:
        buffers = self.inner.named_buffers() if isinstance(self.inner, nn.Module) else ()
        return {"kind": "own"}, {**self._store["params"], **self._outside_store, **dict(buffers)}

    def trained_tensors(self) -> list[Tensor]:
        """The unconstrained tensors that calls so far have created."""
        leaves = [*self._store["params"].values(), *self._outside_store.values()]
        return [leaf for leaf in leaves if leaf.requires_grad]
