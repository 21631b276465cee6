"""Products with J(x), the Jacobian of a model's outputs with respect to the covered sites."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyro_mcd.curvature.sites import CoveredSites
from pyro_mcd.models.batch import Batch, count_examples, each, take, to_device
from pyro_mcd.models.layers import differentiable, evaluating
from pyro_mcd.models.network import SLOW_VMAP_WARNING
from pyro_mcd.models.once import Once

# The memory budget, in numbers held at once.
GRADIENT_BUDGET, ACTIVATION_BUDGET = 2**21, 2**24
# A convolution is slower under `vmap` than in a loop, unless it is this small.
SMALL_CONVOLUTION = 256


class Jacobian:
    """At the centre of `sites`. Use it inside `differentiating`, on inputs from `prepared`."""

    def __init__(self, sites: CoveredSites) -> None:
        self.sites, self.model, self.weights = sites, sites.model, sites.weights
        self.gradients_at_once = max(1, GRADIENT_BUDGET // sites.size)
        self.vectorises = sites.size <= SMALL_CONVOLUTION or all(w.dim() <= 2 for w in self.weights)

    @contextmanager
    def differentiating(self, keeps_gradients: bool = False) -> Iterator[None]:
        """With `keeps_gradients`, those of the results reach the inputs."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(keeps_gradients),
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

    def activations(self, x: Batch) -> tuple[int, int]:
        """About how many numbers an example gives before the first covered layer, and from it."""
        return self.model.activations(take(x, slice(2)), self.sites.uses)

    def examples_at_once(self, x: Batch, directions: int = 1) -> int:
        """How many examples' activations may be held, with the derivatives along these directions.

        The layers before the first covered one have none.
        """
        before, after = self.activations(x)
        return max(1, ACTIVATION_BUDGET // max(1, before + directions * after))

    def outputs(self, x: Batch) -> Tensor:
        return self._outputs(self.weights, x)

    def _outputs(self, weights: Sequence[Tensor], x: Batch) -> Tensor:
        return self.model.outputs_of_one(self.sites.values(weights), x)

    def backward(self, x: Batch, vectors: Tensor, group: int = 1) -> list[Tensor]:
        """Σ J(x)ᵀ v over each `group` of consecutive examples, for each site.

        `vectors` has the shape (turns, examples, ..., width), and the results (turns, groups, ...).
        All the turns share one run of the model.
        """
        vectors = vectors.to(self.weights[0]).transpose(0, 1)
        if spare := -len(vectors) % group:
            x = take(x, torch.arange(len(vectors) + spare).clamp_max(len(vectors) - 1))
            vectors = nn.functional.pad(vectors, (0, 0) * (vectors.dim() - 1) + (0, spare))
        x = each(lambda part: part.unflatten(0, (-1, group)), x)
        vectors = vectors.unflatten(0, (-1, group)).transpose(1, 2)
        # `torch.func.vjp` would import torch's compiler, which takes a second.
        leaves = [w.detach().expand(len(vectors), *w.shape).requires_grad_() for w in self.weights]
        grad = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        grad = partial(grad, create_graph=torch.is_grad_enabled())

        def products(outputs: Tensor, leaves: list[Tensor], turns: Tensor) -> list[Tensor]:
            found = (grad((outputs * turn).sum(), leaves) for turn in turns)
            return [torch.stack(site) for site in zip(*found, strict=True)]

        with torch.enable_grad():
            if self.vectorises:
                with suppress(RuntimeError):  # A real fault raises again in the loop.
                    outputs = torch.vmap(self._outputs)(leaves, x)
                    return products(outputs, leaves, vectors.transpose(0, 1))
                self.vectorises = False
            leaves = [weight.detach().requires_grad_() for weight in self.weights]
            groups = [
                products(self._outputs(leaves, take(x, place)), leaves, turns)
                for place, turns in enumerate(vectors)
            ]
        return [torch.stack(site, 1) for site in zip(*groups, strict=True)]

    def at(self, x: Batch) -> Callable[[Sequence[Tensor]], Tensor]:
        """The outputs as a function of the weights, with what comes before those already run."""
        function = partial(self._outputs, x=x)
        if self.model.is_built_in or not (self.model.is_dense or self.activations(x)[0]):
            return function
        (once := Once(function))(self.weights)
        return once

    def through(self, run: Callable[..., Tensor], weights: Sequence[Tensor]) -> Tensor:
        """The same outputs, by what the model's `outputs_at` has given."""
        return run([value[None] for value in self.sites.values(weights)])[0]

    def forward(self, function: Callable[..., Tensor], directions: Tensor) -> Tensor:
        """J(x) δ of shape (directions, examples, ..., width). Not every layer supports it."""

        def product(tangents: list[Tensor]) -> Tensor:
            return torch.func.jvp(function, (self.weights,), (tangents,))[1]

        tangents = self.sites.tangents(directions)
        if self.vectorises and len(directions) > 1:
            with suppress(RuntimeError):
                return torch.vmap(product)(tangents)
            self.vectorises = False
        return torch.stack([product([t[i] for t in tangents]) for i in range(len(directions))])

    def forward_by_any_means(
        self, x: Batch, directions: Tensor, at: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """The same. For layers that have no forward derivative, it transposes the backward one."""
        with suppress(RuntimeError):
            return self.forward(at or partial(self._outputs, x=x), directions)
        weights, keeps = tuple(self.weights), torch.is_grad_enabled()
        products = [
            torch.autograd.functional.jvp(lambda *w: self._outputs(w, x), weights, own, keeps)[1]
            for own in zip(*self.sites.tangents(directions), strict=True)
        ]
        return torch.stack(products)

    def forward_by_rows(self, x: Batch, directions: Tensor, outputs: Tensor) -> Tensor:
        """The same, through a backward pass for each of the chosen `outputs`; the rest are 0."""
        count, tangents = count_examples(x), self.sites.tangents(directions)
        products = directions.new_zeros(len(outputs), len(directions), count)
        for output in outputs.nonzero().flatten().tolist():
            vectors = directions.new_zeros(count, len(outputs))
            vectors[:, output] = 1
            for site, part in zip(self.backward(x, vectors[None]), tangents, strict=True):
                products[output].addmm_(part.reshape(len(part), -1), site.reshape(count, -1).T)
        return products.permute(1, 2, 0)
