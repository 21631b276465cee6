"""One SVI step for any number of replicas, as a function of tensors alone."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd.family.noise import Noise, TorchNoise
from pyro_mcd.inference.elbo import ElboTerms, elbo_terms
from pyro_mcd.inference.engine.noise_buffer import NoiseBuffer, NoiseCounter
from pyro_mcd.inference.engine.purity import KEEPS_STATE, habit_in
from pyro_mcd.inference.layer_uses import per_example_uses
from pyro_mcd.inference.other_losses import loss_gradients, own_copy
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Rates, adam_update
from pyro_mcd.models.batch import Batch, count_examples, each, parts, rebuilt, take
from pyro_mcd.models.bindings import Bindings

# See `SVIStep._preconditioner`.
MAX_PRECONDITIONER = 30.0


class SVIStep:
    """Runs the first replica's model and guide on every replica's tensors, under `vmap`.

    `state` holds those tensors: all parameters flattened into one, Adam's two moments, and then
    the buffers (rates, prior scales, N). A call is a `Step`'s function, whose result is the ELBO's
    two terms. A replica that is not pure draws its own noise, and must be the only one.
    """

    def __init__(self, replicas: Sequence[Replica], run: Run) -> None:
        first = self._first = replicas[0]
        self.model, self.guide, self._run = first.model, first.guide, run
        self._single, self.noise = len(replicas) == 1, NoiseCounter()
        self._loss = first.loss and own_copy(first.loss, self.model, self.guide)
        # Buffers for which the last call assigned another tensor, each with that tensor.
        self._reassigned: list[tuple[Tensor, Tensor]] = []
        asked = first.is_pure and run.per_example
        self.per_example = per_example_uses(self.model, self.guide, first.x, asked)
        self._tensors = [_trained_and_fixed(replica) for replica in replicas]
        trained, fixed = self._tensors[0]
        self._bindings = Bindings(nn.ModuleList([self.model, self.guide]), [*trained, *fixed])
        self._shapes = [tensor.shape for tensor in trained]
        self._sizes = [tensor.numel() for tensor in trained]
        places = {id(tensor): place for place, tensor in enumerate(trained)}
        pairs = self.guide.latent_parameters() if first.is_pure else []
        self._scale_places = {places[id(m)]: places[id(s)] for m, s in pairs if id(m) in places}
        self._root_rows = min(first.size**0.5, MAX_PRECONDITIONER)
        with torch.no_grad():
            flat = self._stack([nn.utils.parameters_to_vector(t) for t, _ in self._tensors])
            buffers = zip(*(fixed for _, fixed in self._tensors), strict=True)
            self.state = [flat, torch.zeros_like(flat), torch.zeros_like(flat)]
            self.state += [self._stack(list(versions)) for versions in buffers]

    def signature(self) -> Hashable | None:
        """See `Step`."""
        modules = [*self.model.modules(), *self.guide.modules()]
        if not (self._first.is_pure and self.model.is_all_ours and all(map(_is_ours, modules))):
            return None
        named = [*self.model.state_dict(keep_vars=True).items()]
        named += self.guide.state_dict(keep_vars=True).items()
        return (
            tuple(map(type, modules)),
            tuple((name, t.shape, t.requires_grad) for name, t in named),
            repr(self.guide.saved_form()[0]),
            tuple(self.per_example.items()),
            self._run.bf16,
            self.model.masks_missing,
            self.model.temperature,
        )

    def measure(self, x: Batch, y: Tensor, *, watches: bool) -> str | None:
        """Find how much `noise` one replica takes for this batch and, if it `watches`, a habit."""
        flat, _, _, *buffers = (t.clone() if self._single else t[0].clone() for t in self.state)

        def call() -> None:
            if self._first.is_pure:
                terms = self._bound_terms(x, y, self.noise, flat.requires_grad_(), buffers)
                torch.autograd.grad(terms.kl - terms.log_likelihood, flat)
            else:
                self._gradient_in_place(x, y, flat.new_ones(2), flat, buffers)

        if not watches:
            call()
            return None
        explicit = [] if self._first.is_pure else self._tensors[0][1]
        habit = habit_in(call, (self.model, self.guide), explicit)
        return KEEPS_STATE if self._reassigned else habit

    def __call__(self, *tensors: Tensor) -> Tensor:
        count = len(parts(self._first.x))
        x = rebuilt(self._first.x, tensors[:count])
        y, uniform, normal, row, flat, mean, square, *buffers = tensors[count:]
        step_size, noise_warmup, weights = Rates.of(row)
        # Autocast narrows only the matrix products, so the KL and the likelihood stay float32.
        narrow = torch.autocast(row.device.type, torch.bfloat16) if self._run.bf16 else None
        with self.model.warming_up(noise_warmup), narrow or nullcontext():
            if self._first.is_pure:
                terms, gradient = self.gradient(x, y, uniform, normal, weights, flat, buffers)
            else:
                terms, gradient = self._gradient_in_place(x, y, weights, flat, buffers)
        for buffer, value in self._reassigned:
            buffer.copy_(value.detach())
        if self._run.shard is not None:
            self._run.shard.add_up(terms, gradient)
        if self._scale_places:
            step_size = step_size * self._preconditioner(flat)
        adam_update(flat, gradient, mean, square, step_size)
        return terms

    def _preconditioner(self, flat: Tensor) -> Tensor:
        """Adam's steps have one size, but a latent variable has the user's units.

        Its mean therefore moves in units of σ √N, about what one row says of it, if that is over 1.
        """
        pieces = flat.split_with_sizes(self._sizes, -1)
        factors = [torch.ones_like(piece) for piece in pieces]
        for place, scale_place in self._scale_places.items():
            factors[place] = (pieces[scale_place].exp() * self._root_rows).clamp_min(1)
        return torch.cat(factors, -1)

    def gradient(
        self,
        x: Batch,
        y: Tensor,
        uniform: Tensor,
        normal: Tensor,
        weights: Tensor,
        flat: Tensor,
        buffers: list[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The ELBO's terms, and the gradient of their sum with `weights`, such as (−1, 1)."""

        def of_one(x: Batch, y: Tensor, uniform: Tensor, normal: Tensor, *state: Any) -> ElboTerms:
            return self._bound_terms(x, y, NoiseBuffer(uniform, normal), *state)

        leaf, noise_axis = flat.detach().requires_grad_(), None if self._run.share_noise else 0
        axes = 0, 0, noise_axis, noise_axis, 0, 0
        of_all = torch.vmap(of_one, axes) if flat.dim() > 1 else of_one
        terms = torch.stack(of_all(x, y, uniform, normal, leaf, buffers), -1)
        # Given the weights as `grad_outputs`, torch would import SymPy, which takes half a second.
        (gradient,) = torch.autograd.grad((terms * weights).sum(), leaf)
        return terms.detach(), gradient

    def _gradient_in_place(
        self, x: Batch, y: Tensor, weights: Tensor, flat: Tensor, buffers: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The same for a replica that is not pure."""
        leaves, fixed = self._tensors[0]
        with _holding([*leaves, *fixed], [*self._unflatten(flat), *buffers]):
            terms = torch.stack(self._terms(x, y, TorchNoise()))
            if self._loss is None:
                found = torch.autograd.grad((terms * weights).sum(), leaves, materialize_grads=True)
            else:
                found = loss_gradients(
                    self._loss, self.model, self.guide, (x, y), leaves, weights[1]
                )
        return terms.detach(), torch.cat([gradient.flatten() for gradient in found])

    def _bound_terms(
        self, x: Batch, y: Tensor, noise: Noise, flat: Tensor, buffers: list[Tensor]
    ) -> ElboTerms:
        with self._bindings.bound_to([*self._unflatten(flat), *buffers]):
            terms = self._terms(x, y, noise)
            pairs = zip(buffers, self._bindings.values()[len(self._sizes) :], strict=True)
            self._reassigned = [
                (old, new)
                for old, new in pairs
                if new is not old and new is not None and new.shape == old.shape
            ]
        return terms

    def _terms(self, x: Batch, y: Tensor, noise: Noise) -> ElboTerms:
        """Those of the batch or, among several processes, this one's share of them."""
        terms = partial(elbo_terms, self.model, self.guide, per_example=self.per_example)
        if self._run.shard is None:
            return terms(x, y, noise=noise)
        x, y, examples, share = self._run.shard.cut(x, y, noise)
        log_likelihood, kl = terms(x, y, noise=noise, example_noise=examples)
        # The shares add up to one, so the KL is counted once.
        return ElboTerms(share * log_likelihood, share * kl)

    def write_back(self) -> None:
        """Copy the trained state into each replica's own model and guide."""
        flat, _, _, *buffers = (t.unsqueeze(0) if self._single else t for t in self.state)
        with torch.no_grad():
            for index, (trained, fixed) in enumerate(self._tensors):
                values = [*self._unflatten(flat[index]), *(buffer[index] for buffer in buffers)]
                for tensor, value in zip([*trained, *fixed], values, strict=True):
                    tensor.copy_(value)

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split_with_sizes(self._sizes), self._shapes, strict=True)
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in pairs]

    def _stack(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0].clone() if self._single else torch.stack(tensors)


@contextmanager
def _holding(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Another library may keep its tensors anywhere, so their memory is swapped and not they."""
    before = [tensor.data for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value.to(tensor.dtype)
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data = value


def _is_ours(module: nn.Module) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks
    return type(module).__module__.startswith(("pyro_mcd.", "torch.nn.")) and not hooked


def _trained_and_fixed(replica: Replica) -> tuple[list[Tensor], list[Tensor]]:
    """Checkpoints hold them in this order."""
    model, guide = replica.model, replica.guide
    if replica.is_pure:
        tensors = [*model.state(), *guide.parameters(), *guide.buffers()]
    else:
        x = each(torch.clone, take(replica.x, slice(2)))
        guide.prepare(x, replica.y[: count_examples(x)].clone())
        if not guide.trained_tensors():
            raise ValueError("the guide has no Pyro parameters to train")
        tensors = [*guide.trained_tensors(), *model.state()]
    return [t for t in tensors if t.requires_grad], [t for t in tensors if not t.requires_grad]
