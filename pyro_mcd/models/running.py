"""Calling a user's network: its arguments, its output, and the dropout that it has of its own."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pyro_mcd._utils.indices import checked_indices
from pyro_mcd.models.batch import ROW_BY_ROW, Batch, count_examples, parts
from pyro_mcd.models.inner_gradients import with_needed_gradients

CHANNEL_DROPOUTS = {"dropout1d", "dropout2d", "dropout3d", "feature_dropout"}
_DROPOUTS = {"dropout", "alpha_dropout", "feature_alpha_dropout", *CHANNEL_DROPOUTS}
# Their dropout rate is their first argument that is a float, or the keyword `dropout_p`.
_WITH_DROPOUT = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_WITH_DROPOUT |= {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "data_ptr"}
_BUILDS_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class NoTensorError(TypeError):
    """A network has returned something other than a tensor."""


def run_network(net: nn.Module, x: Batch) -> Tensor:
    """Outputs of shape (rows, ...). It gets a copy of `x`, which it may change in place."""
    rows = count_examples(x)
    with checked_indices(parts(x)[0]):
        output = with_needed_gradients(net, lambda copy: as_matrix(call(net, copy), rows), x)
    if output.shape[0] != rows:
        raise ValueError(
            f"the network must return shape (rows, ...), but gave {tuple(output.shape)} for "
            f"{rows} rows. Rows lie along the first axis of x, also for a time-first layer. "
            + ROW_BY_ROW
        )
    return output


def call(net: nn.Module, x: Batch) -> Any:
    """A tuple or dict is spread if `forward` can take it so."""
    kind: Any = type(net)
    if isinstance(x, dict) and _accepts(kind, 0, tuple(x)):
        return net(**x)
    if isinstance(x, tuple) and _accepts(kind, len(x), ()):
        return net(*x)
    return net(x)


def as_matrix(output: Any, rows: int | None = None) -> Tensor:
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if not isinstance(output, Tensor):
        raise NoTensorError(
            f"the network must return one tensor, or a mapping with 'logits', but gave a "
            f"{type(output).__name__}. Wrap it in a module that picks the output, or that joins a "
            "mean and its noise by torch.column_stack for likelihood='heteroscedastic'."
        )
    if output.dim() >= 2:
        return output
    # A final `.squeeze()` also removes the row axis of a single row.
    return output.reshape(1, -1) if rows == 1 else output.reshape(-1, 1)


@functools.lru_cache(maxsize=64)
def _accepts(kind: type[nn.Module], positions: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(kind.forward).bind(None, *range(positions), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


class DropoutOff(TorchFunctionMode):
    """Skips a network's own dropout, in modules and functions alike. The guide replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def instead(self, function: str, rate: float, input: Tensor | None) -> Tensor | None:
        """What a dropout call returns. One inside a fused layer has no `input` of its own."""
        self.found = True
        return input

    def keeps(self) -> bool:
        """Whether the dropout call that has just come is to run as it is."""
        return False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = str(getattr(func, "__name__", "")).rstrip("_")  # In a form that compiles.
        if name in _DROPOUTS:
            input = args[0] if args else kwargs["input"]
            rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
            if rate and self.keeps():
                return func(*args, **kwargs)
            return self.instead(name, rate, input) if rate else input
        if name in _WITH_DROPOUT:
            place = next((i for i, value in enumerate(args) if isinstance(value, float)), None)
            if (kwargs.get("dropout_p") or (place is not None and args[place])) and self.keeps():
                return func(*args, **kwargs)
            if rate := kwargs.get("dropout_p"):
                kwargs = {**kwargs, "dropout_p": 0.0}
            elif place is not None and (rate := args[place]):
                args = [*args[:place], 0.0, *args[place + 1 :]]
            if rate:
                self.instead(name, rate, None)
        try:
            return func(*args, **kwargs)
        except IndexError as error:
            if name != "embedding":
                raise
            raise ValueError(
                f"x has a token or position outside an embedding's 0 to {args[1].shape[0] - 1}"
            ) from error


class SomeDropoutOff(DropoutOff):
    """Skips only the dropout calls at these places in the order of all of them."""

    def __init__(self, skipped: Collection[int]) -> None:
        super().__init__()
        self._skipped, self._calls = skipped, itertools.count()

    def keeps(self) -> bool:
        return next(self._calls) not in self._skipped


class ValueReads(TorchFunctionMode):
    """Finds the reads of a tensor's values that are no operations of torch's, as `item` is."""

    found = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _BUILDS_FROM_LISTS:
            lists = [arg for arg in args if isinstance(arg, list | tuple)]
            self.found |= any(map(torch.is_tensor, tree_leaves(lists)))
        self.found |= name in _READS
        return func(*args, **kwargs or {})
