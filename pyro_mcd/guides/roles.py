"""Which latent sites are a network's weights and biases, found by watching what the model does."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from pyro_mcd.guides.uses import CONVOLUTIONS, TRANSPOSED, UseRecorder, tensors_in

SiteRole = Literal["weight", "bias", "latent"]
ROLES = "weight", "bias", "latent"

_LAYERS = {*TRANSPOSED, *CONVOLUTIONS, "embedding", "embedding_bag", "bilinear"}
_NORMALISERS = {"layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm"}
_PRODUCTS = {"matmul", "rmatmul", "mm", "mv", "bmm", "addmm", "baddbmm", "einsum", "tensordot"}
_MULTIPLYING = "layer", "product", "broadcast product"
_SUMS = {"add", "radd", "sub", "rsub"}
_SCALINGS = {"mul", "rmul", "div", "truediv"}
# `get` is an attribute such as `.T`.
_VIEWS = {"get", "t", "transpose", "permute", "movedim", "reshape", "view", "flatten", "unflatten"}
_VIEWS |= {"squeeze", "unsqueeze", "expand", "contiguous", "clone", "to", "float", "double"}
_VIEWS |= {"getitem", "split", "chunk", "unbind", "neg"}
# Among a tensor's sources, it stands for anything that has rows of data.
_DATA = ""
# Before a site's name there, it stands for the units that the site's layer gives.
_UNITS = "units of "


class _Step(NamedTuple):
    """What a call did with a site, and the sites from which its other operands were computed."""

    kind: Literal["layer", "product", "broadcast product", "broadcast sum", "other"]
    beside: frozenset[str]


class FlowRecorder(UseRecorder):
    """Also follows each watched tensor through views and rescalings, to where it is used."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: defaultdict[str, list[_Step]] = defaultdict(list)
        # By a tensor's id: itself, the sites that it is a form of, and all that it depends on.
        self._known: dict[int, tuple[Tensor, frozenset[str], frozenset[str]]] = {}
        self._axes: dict[str, int] = {}
        self._points: list[str] = []

    def watch(self, name: str, tensor: Tensor, plated: bool = False) -> None:
        super().watch(name, tensor)
        sources = frozenset([name, _DATA] if plated else [name])
        self._known[id(tensor)] = tensor, frozenset([name]), sources
        self._axes[name] = tensor.dim()

    def record(self, function: str, tensors: Sequence[Tensor], output: Any) -> None:
        super().record(function, tensors, output)
        function = function.strip("_")
        results = list(tensors_in([output]))
        for tensor in tensors:
            if id(tensor) not in self._known and _is_parameter(tensor):
                self._points.append(name := f"parameter {id(tensor)}")
                self.watch(name, tensor)
        known = [self._known[id(tensor)] for tensor in tensors if id(tensor) in self._known]
        if not (known and results):
            return
        unknown = (tensor for tensor in tensors if id(tensor) not in self._known)
        known += [(t, frozenset(), frozenset([_DATA])) for t in unknown if t.numel() > 1]
        sources = frozenset().union(*(each for *_, each in known))
        forms: set[str] = set()
        for tensor, sites, _ in known:
            others = frozenset().union(*(each for t, _, each in known if t is not tensor))
            if (
                (function in _VIEWS and tensor is tensors[0] and _picks_nothing(tensors))
                or (function in _SUMS | _SCALINGS and tensor.shape == results[0].shape)
                or (function in _PRODUCTS and _DATA not in others)  # As by a Cholesky factor.
            ):
                forms |= sites
                continue
            for site in sites:
                self._steps[site].append(_Step(kind := _kind(function), others - {site}))
                sources |= {_UNITS + site} if kind in _MULTIPLYING else set()
        for result in results:
            self._known[id(result)] = result, frozenset(forms), sources

    def roles(
        self, plated: Mapping[str, int], bound: Collection[str], every_layer: bool
    ) -> dict[str, SiteRole]:
        """A matrix holds weights if it has hidden units beside it, and else coefficients.

        `plated` has the number of axes outside plates, for each site that is in one. The `bound`
        sites can be no layer's. With `every_layer`, a matrix needs no hidden units.
        """
        arrays = {name for name, axes in self._axes.items() if axes and name not in bound}
        matrices = {name for name in arrays if self._is_matrix(name, name in plated)}
        weights = {
            name
            for name in matrices.difference(self._points)
            if self._has_hidden_units(name, matrices, arrays - plated.keys())
            or ((every_layer or not self._steps[name]) and not plated.get(name))
        }
        return {
            name: "weight" if name in weights else self._other_role(name, name in plated, weights)
            for name in self._axes
        }

    def reads(self, name: str) -> frozenset[str]:
        """The sites from which its layer's inputs were computed."""
        steps = (step for step in self._steps[name] if step.kind in _MULTIPLYING)
        return frozenset().union(*(step.beside for step in steps))

    def _is_matrix(self, name: str, plated: bool) -> bool:
        kinds = {step.kind for step in self._steps[name]}
        products = {"layer", "product"} if plated else {"layer", "product", "broadcast product"}
        return self._axes[name] > 1 and (not kinds or bool(kinds & products))

    def _has_hidden_units(self, name: str, matrices: set[str], vectors: set[str]) -> bool:
        """It reads another matrix's units, or another array multiplies its own."""
        read = {source.removeprefix(_UNITS) for source in self.reads(name)}
        feeds = any(_UNITS + name in self.reads(other) for other in matrices | vectors)
        return feeds or bool(read & matrices)

    def _other_role(self, name: str, plated: bool, weights: set[str]) -> SiteRole:
        if plated or not self._axes[name]:
            return "latent"
        kinds = {step.kind for step in self._steps[name] if step.beside & weights}
        if "product" in kinds and self._axes[name] == 1 and "layer" not in kinds:
            return "weight"
        return "bias" if kinds & {"layer", "broadcast sum"} else "latent"


def _is_parameter(tensor: Tensor) -> bool:
    """Whether it is an array that torch or Pyro's store holds for training."""
    return tensor.dim() > 0 and (
        isinstance(tensor, nn.Parameter) or "unconstrained" in vars(tensor)
    )


def _picks_nothing(tensors: Sequence[Tensor]) -> bool:
    """Indexing by a tensor picks one effect for each row, and is no mere view."""
    return all(tensor.is_floating_point() for tensor in tensors)


def _kind(function: str) -> Any:
    if function in _LAYERS | _NORMALISERS:
        return "layer"
    if function in _PRODUCTS:
        return "product"
    if function in _SUMS:
        return "broadcast sum"
    return "broadcast product" if function in _SCALINGS else "other"
