"""Watching how a model uses its weights, which is what decides where their rows lie."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

_METADATA = (Tensor.shape, Tensor.dtype, Tensor.device)
TRANSPOSED = {"linear", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"}
TRANSPOSED |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
CONVOLUTIONS = {f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)}


class Rows(NamedTuple):
    """Where a tensor's rows lie: `RowMixture`'s `row_dims` and `groups`. A bias has no axes."""

    dims: tuple[int, ...] = ()
    groups: int = 1

    @classmethod
    def of_plain(cls, values: Sequence[Any]) -> "Rows":
        return cls(tuple(values[0]), values[1])

    @classmethod
    def of_convolution(cls, ndim: int, groups: int, *, transposed: bool) -> "Rows":
        """All that leaves one input channel."""
        axes = tuple(range(-ndim, 0))
        return cls(axes[1:]) if transposed else cls((axes[0], *axes[2:]), groups)


@dataclass(frozen=True)
class WeightUse:
    """One torch call that read a watched tensor, as the `position`-th of its tensors."""

    function: str
    position: int
    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    output: Any = field(repr=False, compare=False)


class UseRecorder(TorchFunctionMode):
    """Records every torch call that reads the values of a watched tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: defaultdict[str, list[WeightUse]] = defaultdict(list)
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
        output = func(*args, **kwargs)
        if not any(getattr(func, "__self__", None) is getter for getter in _METADATA):
            self.record(func.__name__, list(tensors_in([*args, *kwargs.values()])), output)
        return output

    def record(self, function: str, tensors: Sequence[Tensor], output: Any) -> None:
        for position, tensor in enumerate(tensors):
            if id(tensor) in self._watched:
                use = WeightUse(function, position, tensor.shape, tensors[0].shape, output)
                self.uses[self._watched[id(tensor)][0]].append(use)


def layer_rows(uses: Sequence[WeightUse]) -> Rows | None:
    """A tensor's rows if it is a torch layer's weight: each is all that leaves one input."""
    for use in uses:
        ndim = len(use.shape)
        if use.position == 0 or ndim < 2:
            continue
        if use.function == "multi_head_attention_forward" and use.shape[0] == 3 * use.shape[1]:
            return Rows((-2,), groups=3)
        if use.function in TRANSPOSED:
            return Rows((-2,))
        if use.function == "embedding":
            return Rows((-1,))
        if use.function in CONVOLUTIONS:
            groups = use.input_shape[1 - ndim] // use.shape[1]
            return Rows.of_convolution(ndim, groups, transposed="transpose" in use.function)
    return None


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
