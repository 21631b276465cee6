"""Watching how a model uses its weights, which is what decides where their rows lie."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_METADATA = (Tensor.shape, Tensor.dtype, Tensor.device)
_TRANSPOSED = {"linear", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_TRANSPOSED |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}


@dataclass(frozen=True)
class Use:
    """One torch call that read a watched tensor, and the shape of that call's first argument."""

    function: str
    is_input: bool
    shape: tuple[int, ...]
    input_shape: tuple[int, ...]


class UseRecorder(TorchFunctionMode):
    """Records every torch call that reads the values of a watched tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        self._watched: dict[int, tuple[str, Tensor]] = {}

    def watch(self, name: str, tensor: Tensor) -> None:
        self._watched[id(tensor)] = name, tensor  # Holding it keeps its id from being reused.

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not any(getattr(func, "__self__", None) is getter for getter in _METADATA):
            tensors = list(_tensors([*args, *kwargs.values()]))
            for position, tensor in enumerate(tensors):
                if id(tensor) in self._watched:
                    use = Use(func.__name__, position == 0, tensor.shape, tensors[0].shape)
                    self.uses[self._watched[id(tensor)][0]].append(use)
        return func(*args, **kwargs)


def layer_row_dims(uses: Sequence[Use]) -> tuple[int, ...] | None:
    """The axes of one row if the tensor is a torch layer's weight: all that leaves one input."""
    for use in uses:
        if use.is_input or len(use.shape) < 2:
            continue
        axes = range(-len(use.shape), 0)
        if use.function in _TRANSPOSED:
            return (-2,)
        if use.function in {"conv1d", "conv2d", "conv3d"}:
            return (axes[0], *axes[2:])
        if use.function.startswith("conv_transpose"):
            return tuple(axes[1:])
    return None


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
