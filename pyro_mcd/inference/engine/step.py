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
from pyro_mcd.inference.engine.purity import Habits, habits_in
from pyro_mcd.inference.engine.shard import Shard
from pyro_mcd.inference.layer_uses import per_example_uses
from pyro_mcd.inference.other_losses import loss_gradients, own_copy
from pyro_mcd.inference.per_example import LayerUse
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.schedule import Rates, adam_update
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch, count_examples, each, take
from pyro_mcd.models.bindings import Bindings

# See `ReplicaStep._preconditioner`.
MAX_PRECONDITIONER = 30.0


class ReplicaStep:
    """Runs the first replica's model and guide on every replica's tensors, under `vmap`.

    `state` holds those tensors: all parameters flattened into one, Adam's two moments, and then
    the buffers (rates, prior scales, N), each with a leading replica axis unless there is one
    replica. A call takes a step's inputs followed by `state`, updates the state in place, and
    returns the ELBO's two terms for each replica. It takes one replica's part of all these too.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        *,
        share_noise: bool = False,
        bf16: bool = False,
        shard: Shard | None = None,
    ) -> None:
        first = replicas[0]
        self.model, self.guide = first.model, first.guide
        self._single, self._share_noise, self.bf16 = len(replicas) == 1, share_noise, bf16
        self._shard, self.noise, self.habits = shard, NoiseCounter(), Habits()
        # Buffers for which the last call assigned another tensor, each with that tensor.
        self._reassigned: list[tuple[Tensor, Tensor]] = []
        self.per_example = per_example_uses(self.model, self.guide, first.x)
        self._tensors = [_trained_and_fixed(replica) for replica in replicas]
        trained, fixed = self._tensors[0]
        self._bindings = Bindings(nn.ModuleList([self.model, self.guide]), [*trained, *fixed])
        self._shapes = [tensor.shape for tensor in trained]
        self._sizes = [tensor.numel() for tensor in trained]
        places = {id(tensor): place for place, tensor in enumerate(trained)}
        pairs = self.guide.latent_parameters()
        self._scale_places = {places[id(m)]: places[id(s)] for m, s in pairs if id(m) in places}
        self._root_rows = min(first.size**0.5, MAX_PRECONDITIONER)
        with torch.no_grad():
            flat = self._stack([nn.utils.parameters_to_vector(t) for t, _ in self._tensors])
            buffers = zip(*(fixed for _, fixed in self._tensors), strict=True)
            self.state = [flat, torch.zeros_like(flat), torch.zeros_like(flat)]
            self.state += [self._stack(list(versions)) for versions in buffers]

    def signature(self) -> Hashable | None:
        """What fixes this step's operations, beside its inputs' shapes, if all its code is ours."""
        parts = [*self.model.modules(), *self.guide.modules()]
        if not self.model.is_all_ours or not all(map(_is_ours, parts)):
            return None
        named = [*self.model.state_dict(keep_vars=True).items()]
        named += self.guide.state_dict(keep_vars=True).items()
        return (
            tuple(map(type, parts)),
            tuple((name, t.shape, t.requires_grad) for name, t in named),
            repr(self.guide.saved_form()[0]),
            tuple(self.per_example.items()),
            self.bf16,
            self.model.masks_missing,
            self.model.temperature,
        )

    def measure(self, x: Batch, y: Tensor) -> None:
        """Find how much `noise` one replica takes for this batch, and the `habits` of its code."""
        flat, _, _, *buffers = (t.clone() if self._single else t[0].clone() for t in self.state)

        def call() -> None:
            terms = self._terms(x, y, self.noise, flat.requires_grad_(), buffers)
            torch.autograd.grad(terms.kl - terms.log_likelihood, flat)

        if self.signature() is not None:
            call()
        else:
            keeps_state, reads_values = habits_in(call, (self.model, self.guide), ())
            self.habits = Habits(keeps_state or bool(self._reassigned), reads_values)

    def __call__(
        self, x: Batch, y: Tensor, uniform: Tensor, normal: Tensor, row: Tensor, *state: Tensor
    ) -> Tensor:
        flat, mean, square, *buffers = state
        step_size, noise_warmup, weights = Rates.of(row)
        with _conditions(self.model, noise_warmup, self.bf16):
            terms, gradient = self.gradient(x, y, uniform, normal, weights, flat, buffers)
        for buffer, value in self._reassigned:
            buffer.copy_(value.detach())
        if self._shard is not None:
            self._shard.add_up(terms, gradient)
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
        leaf = flat.detach().requires_grad_()
        run: Any = self._terms_from_buffer
        if flat.dim() > 1:
            noise_axis = None if self._share_noise else 0
            run = torch.vmap(run, in_dims=(0, 0, noise_axis, noise_axis, 0, 0))
        terms = torch.stack(run(x, y, uniform, normal, leaf, buffers), -1)
        (gradient,) = torch.autograd.grad(terms, leaf, weights.expand_as(terms))
        return terms.detach(), gradient

    def _terms_from_buffer(
        self, x: Batch, y: Tensor, uniform: Tensor, normal: Tensor, flat: Tensor, buffers: Any
    ) -> ElboTerms:
        return self._terms(x, y, NoiseBuffer(uniform, normal), flat, buffers)

    def _terms(self, x: Batch, y: Tensor, noise: Noise, flat: Tensor, buffers: Any) -> ElboTerms:
        with self._bindings.bound_to([*self._unflatten(flat), *buffers]):
            terms = _own_terms(self, x, y, noise, self._shard)
            pairs = zip(buffers, self._bindings.values()[len(self._sizes) :], strict=True)
            self._reassigned = [
                (old, new)
                for old, new in pairs
                if new is not old and new is not None and new.shape == old.shape
            ]
        return terms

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


class ExternalStep:
    """The same step for a guide or a loss from outside this library, which draws its own noise."""

    def __init__(self, replica: Replica, *, bf16: bool = False, shard: Shard | None = None) -> None:
        self._loss = replica.loss and own_copy(replica.loss, replica.model, replica.guide)
        self._shard, self.noise, self.habits = shard, NoiseCounter(), Habits()
        self.per_example: dict[str, LayerUse] = {}
        self.model, self.guide, self.bf16 = replica.model, replica.guide, bf16
        x = each(torch.clone, take(replica.x, slice(2)))
        self.guide.prepare(x, replica.y[: count_examples(x)].clone())
        self._leaves = self.guide.trained_tensors()
        if not self._leaves:
            raise ValueError("the guide has no Pyro parameters to train")
        self._leaves += [tensor for tensor in self.model.state() if tensor.requires_grad]
        flat = nn.utils.parameters_to_vector(self._leaves).detach()
        self._fixed = [tensor for tensor in self.model.state() if not tensor.requires_grad]
        moments = torch.zeros_like(flat), torch.zeros_like(flat)
        self.state = [flat, *moments, *(tensor.detach() for tensor in self._fixed)]

    def signature(self) -> None:
        return None

    def measure(self, x: Batch, y: Tensor) -> None:
        flat, _, _, *fixed = (tensor.clone() for tensor in self.state)
        call = partial(self._gradient, x, y, flat.new_ones(2), flat, fixed)
        self.habits = habits_in(call, (self.model, self.guide), self._fixed)

    def __call__(
        self, x: Batch, y: Tensor, uniform: Tensor, normal: Tensor, row: Tensor, *state: Tensor
    ) -> Tensor:
        flat, mean, square, *fixed = state
        step_size, noise_warmup, weights = Rates.of(row)
        with _conditions(self.model, noise_warmup, self.bf16):
            terms, gradient = self._gradient(x, y, weights, flat, fixed)
        if self._shard is not None:
            self._shard.add_up(terms, gradient)
        adam_update(flat, gradient, mean, square, step_size)
        return terms

    def _gradient(
        self, x: Batch, y: Tensor, weights: Tensor, flat: Tensor, fixed: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        with _holding([*self._leaves, *self._fixed], [*self._unflatten(flat), *fixed]):
            terms = torch.stack(_own_terms(self, x, y, TorchNoise(), self._shard))
            if self._loss is None:
                gradients = torch.autograd.grad(
                    terms, self._leaves, weights, materialize_grads=True
                )
            else:
                gradients = loss_gradients(
                    self._loss, self.model, self.guide, (x, y), self._leaves, weights[1]
                )
        return terms.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def write_back(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._leaves, self._unflatten(self.state[0]))

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split([leaf.numel() for leaf in self._leaves]), self._leaves, strict=True)
        return [piece.view_as(leaf).to(leaf.dtype) for piece, leaf in pairs]


@contextmanager
def _holding(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Another library may keep its tensors anywhere, so their memory is swapped and not they."""
    before = [tensor.data for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data = value


def _own_terms(
    step: ReplicaStep | ExternalStep, x: Batch, y: Tensor, noise: Noise, shard: Shard | None
) -> ElboTerms:
    """The terms of the batch or, among several processes, this one's share of them."""
    if shard is None:
        return elbo_terms(step.model, step.guide, x, y, noise=noise, per_example=step.per_example)
    x, y, examples, share = shard.cut(x, y, noise)
    log_likelihood, kl = elbo_terms(
        step.model,
        step.guide,
        x,
        y,
        noise=noise,
        per_example=step.per_example,
        example_noise=examples,
    )
    # The shares add up to one, so the KL is counted once.
    return ElboTerms(share * log_likelihood, share * kl)


@contextmanager
def _conditions(model: Model, noise_warmup: Tensor, bf16: bool) -> Iterator[None]:
    # Autocast narrows only the matrix products, so the KL and the likelihood stay float32.
    precision = torch.autocast(noise_warmup.device.type, torch.bfloat16) if bf16 else nullcontext()
    with model.warming_up(noise_warmup), precision:
        yield


def _is_ours(module: nn.Module) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks
    return type(module).__module__.startswith(("pyro_mcd.", "torch.nn.")) and not hooked


def _trained_and_fixed(replica: Replica) -> tuple[list[Tensor], list[Tensor]]:
    tensors = [*replica.model.state(), *replica.guide.parameters(), *replica.guide.buffers()]
    return [t for t in tensors if t.requires_grad], [t for t in tensors if not t.requires_grad]
