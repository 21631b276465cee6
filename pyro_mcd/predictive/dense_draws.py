"""Posterior draws of a network with a dense output, run one at a time so that none is kept."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.plain import named_tensors, prefixed
from pyro_mcd.likelihoods.named import likelihood_name
from pyro_mcd.models.batch import Batch, blocks, count_examples, parts, take, to_device
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.layers import evaluating
from pyro_mcd.models.layout import is_observed
from pyro_mcd.predictive.draws import Member, NonFiniteOutputError, shares
from pyro_mcd.predictive.mixture import rescaled

# The most numbers that a block of rows has in one layer.
BLOCK_NUMBERS = {"cpu": 2**23, "cuda": 2**27}


class DenseDraws:
    """As `Draws`. Each draw is the same function for every block, but for any dropout kept."""

    def __init__(self, members: Sequence[Member], count: int, seed: int, prior: bool) -> None:
        self.count = count
        self._sources = [_Source(*share[:3], prior) for share in shares(members, count, seed)]
        self._model = members[0].network
        self.has_plain_logits = likelihood_name(self._model.likelihood) == "categorical"

    def blocks(self, chunks: Iterable[Batch], held: int = 1) -> Iterator[tuple[slice, Batch]]:
        """Consecutive blocks of rows, small enough for this many of their outputs to be held."""
        model, done = self._model, 0
        sizes: dict[Any, int] = {}
        for chunk in chunks:
            first = model.network_input(to_device(take(chunk, slice(1)), model.device))
            key = repr([part.shape for part in parts(first)])
            if key not in sizes:
                *widths, last = [1, *model.runner.widths(first).values()]
                sizes[key] = max(
                    1, BLOCK_NUMBERS.get(model.device.type, 1) // max(held * last, *widths)
                )
            for x in blocks(chunk, sizes[key]):
                yield slice(done, done := done + count_examples(x)), x

    def outputs(self, x: Batch, start: int) -> Iterator[tuple[Tensor, Callable[..., Any]]]:
        """Each draw's output for the block at row `start`, and what makes a distribution of it."""
        x = self._model.network_input(to_device(x, self._model.device))
        for source in self._sources:
            for draw in range(source.count):
                yield source.output(draw, x, start), source.observer(draw)

    def observations(self, x: Batch, start: int, precise: bool = False) -> Iterator[Any]:
        """Each draw's distribution of every element. If `precise`, in float64 on the CPU."""
        for output, observer in self.outputs(x, start):
            yield observer(output.cpu().double() if precise else output)


class _Source:
    def __init__(self, member: Member, count: int, seed: int, prior: bool) -> None:
        self.model, self.count, self._seed = member.network, count, seed
        self._drawn = {} if prior else member.guide.likelihood_draws(count, seed)
        if prior:
            sampler = self.model.prior_sampler(seed)
            self._weights = lambda draw: [values[0] for values in sampler(range(draw, draw + 1))]
        else:
            self._weights = member.guide.one_by_one(list(self.model.sites), count, seed)

    def output(self, draw: int, x: Batch, start: int) -> Tensor:
        model = self.model
        own_noise = seeded(spawn_seed(self._seed, draw, start, 4), model.device)
        with torch.no_grad(), own_noise, evaluating(model), model.drawing():
            output = model.run(self._weights(draw), x)
        if output.sum().isnan() or output.amax().isinf():
            raise NonFiniteOutputError("the network's output is not finite for some rows")
        return output

    def observer(self, draw: int) -> Callable[..., Any]:
        likelihood = self.model.likelihood

        def observation(output: Tensor, is_arranged: bool = False) -> Any:
            own = prefixed(named_tensors(likelihood), "likelihood.")
            values = [
                (self._drawn[n][draw] if n in self._drawn else t).to(output.device)
                for n, t in own.items()
            ]
            bound = Bindings(likelihood, own.values()).bound_to(values)
            with torch.no_grad(), pyro.validation_enabled(False), bound:
                return likelihood(output) if is_arranged else self.model.observation(output)

        return observation


def element_log_likelihoods(observation: Any, y: Tensor) -> Tensor:
    """0 where an element is ignored."""
    if observation.batch_shape != y.shape:
        raise ValueError(
            f"y has elements of the shape {tuple(y.shape[1:])}, but the network gives "
            f"{tuple(observation.batch_shape[1:])}"
        )
    observed = is_observed(y)
    return observation.log_prob(y.where(observed, 1)).where(observed, 0).cpu().double()


def dense_scores(
    draws: DenseDraws, x: Batch, y: Tensor, scales: Sequence[float], is_real: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's log density at each of these scales of the noise, and a real target's mean."""
    densities, means = [], []
    for rows, block in draws.blocks([x]):
        terms, total = [], 0
        for observation in draws.observations(block, rows.start, precise=True):
            variants = (rescaled(observation, scale) for scale in scales)
            each = [element_log_likelihoods(v, y[rows]).flatten(1).sum(1) for v in variants]
            terms.append(torch.stack(each))
            total += observation.mean if is_real else 0
        densities.append(torch.stack(terms).logsumexp(0) - math.log(draws.count))
        means += [torch.as_tensor(total) / draws.count] if is_real else []
    return torch.cat(densities, 1), torch.cat(means) if is_real else None
