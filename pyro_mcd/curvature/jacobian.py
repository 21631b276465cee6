"""Products with J(x), the Jacobian of a network's outputs with respect to its random weights."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyro_mcd.models.batch import Batch, count_examples, each, take, to_device
from pyro_mcd.models.bnn import BNN, SLOW_VMAP_WARNING
from pyro_mcd.models.layers import differentiable, evaluating

# The memory budget, in numbers held at once.
GRADIENT_BUDGET, ACTIVATION_BUDGET = 2**21, 2**24


class Jacobian:
    """Of `model` at `weights`. Use it inside `differentiating`, on inputs from `prepared`."""

    def __init__(self, model: BNN, weights: Sequence[Tensor]) -> None:
        self.model, self.weights = model, [weight.detach() for weight in weights]
        self.gradients_at_once = max(1, GRADIENT_BUDGET // model.weight_count)
        self._vectorises = model.vectorises

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            evaluating(self.model),
            differentiable(self.model),
            sdpa_kernel(SDPBackend.MATH),  # The fused kernels have no forward derivative.
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", SLOW_VMAP_WARNING)
            warnings.filterwarnings("ignore", ".*torch.jit.script")
            yield

    def prepared(self, x: Batch) -> Batch:
        return self.model.network_input(each(torch.clone, to_device(x, self.weights[0].device)))

    def examples_at_once(self, x: Batch) -> int:
        """How many examples' activations a backward pass may hold."""
        activations = sum(self.model.runner.widths(take(x, slice(2))).values())
        return max(1, ACTIVATION_BUDGET // max(1, activations))

    def outputs(self, x: Batch) -> Tensor:
        return self.model.run(self.weights, x)

    def backward(self, x: Batch, vectors: Tensor, group: int = 1) -> list[Tensor]:
        """Σ J(x)ᵀ v over each `group` of consecutive examples, for each site."""
        if spare := -len(vectors) % group:
            x = take(x, torch.arange(len(vectors) + spare).clamp_max(len(vectors) - 1))
            vectors = nn.functional.pad(vectors, (0, 0, 0, spare))
        x = each(lambda part: part.unflatten(0, (-1, group)), x)
        vectors = vectors.to(self.weights[0]).unflatten(0, (-1, group))

        def product(weights: list[Tensor], x: Batch, vectors: Tensor) -> Tensor:
            return (self.model.run(weights, x) * vectors).sum()

        if self._vectorises:
            with suppress(RuntimeError):  # A real fault raises again in the loop.
                return torch.vmap(torch.func.grad(product), (None, 0, 0))(self.weights, x, vectors)
            self._vectorises = False
        leaves = [weight.detach().requires_grad_() for weight in self.weights]
        with torch.enable_grad():
            products = (product(leaves, take(x, i), vectors[i]) for i in range(len(vectors)))
            found = [torch.autograd.grad(p, leaves, materialize_grads=True) for p in products]
        return [torch.stack(site) for site in zip(*found, strict=True)]

    def forward(self, x: Batch, directions: Tensor) -> Tensor:
        """J(x) δ of shape (directions, examples, width). Not every layer supports it."""

        def product(tangents: list[Tensor]) -> Tensor:
            return torch.func.jvp(lambda w: self.model.run(w, x), (self.weights,), (tangents,))[1]

        sites = zip(self._by_site(directions), self.weights, strict=True)
        tangents = [part.reshape(-1, *weight.shape) for part, weight in sites]
        if self._vectorises:
            with suppress(RuntimeError):
                return torch.vmap(product)(tangents)
            self._vectorises = False
        return torch.stack([product([t[i] for t in tangents]) for i in range(len(directions))])

    def forward_by_rows(self, x: Batch, directions: Tensor, outputs: Tensor) -> Tensor:
        """The same, through a backward pass for each of the chosen `outputs`; the rest are 0."""
        count = count_examples(x)
        products = directions.new_zeros(len(outputs), len(directions), count)
        for output in outputs.nonzero().flatten().tolist():
            vectors = directions.new_zeros(count, len(outputs))
            vectors[:, output] = 1
            for site, part in zip(
                self.backward(x, vectors), self._by_site(directions), strict=True
            ):
                products[output].addmm_(part, site.reshape(count, -1).T)
        return products.permute(1, 2, 0)

    def _by_site(self, directions: Tensor) -> Sequence[Tensor]:
        return directions.split([weight.numel() for weight in self.weights], 1)
