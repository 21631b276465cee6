"""Running someone else's guide, such as Pyro's `AutoNormal`, without global state."""

import weakref
from collections.abc import Callable
from typing import Any

import pyro
from torch import Tensor, nn


class ForeignGuide(nn.Module):
    """Gives `inner` a parameter store of its own, so that it shares none with other guides."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        super().__init__()
        # In a tuple: as a submodule, a PyroModule would have its parameters renamed or copied.
        self._inner = (inner,)
        self.example: tuple[Any, ...] = ()  # Arguments to call it with, to draw weights.
        self._store: dict[str, Any] = {"params": {}, "constraints": {}}

    @property
    def inner(self) -> Callable[..., Any]:
        return self._inner[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with pyro.get_param_store().scope(self._store):
            result = self.inner(*args, **kwargs)
        for leaf in self._store["params"].values():
            leaf.unconstrained = weakref.ref(leaf)  # SVI needs this, and the scope removes it.
        return result

    def __getstate__(self) -> dict[str, Any]:
        for leaf in self._store["params"].values():
            vars(leaf).pop("unconstrained", None)
        return super().__getstate__()

    def tensors(self) -> dict[str, Tensor]:
        """All that its draws depend on, by name."""
        buffers = self.inner.named_buffers() if isinstance(self.inner, nn.Module) else ()
        return {**self._store["params"], **dict(buffers)}

    def leaves(self) -> list[Tensor]:
        """The unconstrained tensors that calls so far have created."""
        return [leaf for leaf in self._store["params"].values() if leaf.requires_grad]
