"""What `Posterior.predict` returns."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_choice, check_count, check_fraction
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.turns import takes_turns
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch
from pyro_mcd.models.layout import is_observed
from pyro_mcd.predictive.mixture import Mixture

CRPS_SAMPLES = 1000
# Up to this many outputs are kept, so that a second result does not run the network again.
KEPT_OUTPUTS = 2**24


class DrawSource(Protocol):
    """What it needs of a posterior; see `Draws`."""

    @property
    def count(self) -> int: ...
    def mixtures(self, chunks: Iterable[Batch], width: int) -> Iterator[tuple[slice, Mixture]]: ...
    def running(self, rows: int) -> AbstractContextManager[None]: ...


@takes_turns
class Prediction:
    """The posterior predictive distribution of some rows, in the user's units.

    Results are NumPy arrays shaped like the targets. Each is computed when first asked for, from
    the same draws, a block of rows at a time; the draws' outputs are kept only if they are few.
    """

    def __init__(
        self,
        draws: DrawSource,
        chunks: Callable[[], Iterable[Batch]],
        rows: int,
        targets: Targets,
        seed: int,
        index: pd.Index | None,
        check_rows: Callable[[Any], None],
    ) -> None:
        self._index, self._check_rows = index, check_rows
        self._draws, self._targets, self._seed = draws, targets, seed
        self._chunks, self._rows = chunks, rows
        self._blocks: list[tuple[slice, Mixture]] = []

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"Prediction(rows={len(self)}, draws={self._draws.count})"

    @property
    def mean(self) -> Array:
        """The expected observation. For a categorical likelihood this is `probs`."""
        return self._shaped(self._moments[0]).copy()

    @property
    def std(self) -> Array:
        """The standard deviation of a new observation: both kinds of uncertainty together."""
        return self._shaped((self._moments[1] + self._moments[2]).sqrt())

    @property
    def epistemic_std(self) -> Array:
        """The spread between draws: what more data would reduce."""
        return self._shaped(self._moments[1].sqrt())

    @property
    def aleatoric_std(self) -> Array:
        """The observation noise: what more data would not reduce."""
        return self._shaped(self._moments[2].sqrt())

    def interval(self, level: float = 0.9, *, noise: bool = True) -> tuple[Array, Array]:
        """(lower, upper): the central interval that holds a new observation this often.

        Without `noise` it is that of the function itself: the quantiles of `mean_draws`.
        """
        if noise:
            self._require_numbers("interval")
        tail = (1 - check_fraction("level", level)) / 2
        ends = self._gather(lambda mixture, _: torch.stack(mixture.interval(tail, noise), 1))
        return self._shaped(ends[:, 0]), self._shaped(ends[:, 1])

    def log_prob(self, y: Any) -> Array:
        """The log predictive density, or log probability, of each row's target."""
        observed = self._encode(y)
        return self._gather(lambda mixture, rows: mixture.log_prob(observed[rows])).numpy()

    def pit(self, y: Any) -> Array:
        """The predictive CDF at each target, randomised for counts: uniform if calibrated."""
        self._require_numbers("pit")
        observed = self._encode(y)
        upper = self._gather(lambda mixture, rows: mixture.cdf(observed[rows]))
        if self._targets.kind != "count":
            return self._shaped(upper)
        lower = self._gather(lambda mixture, rows: mixture.cdf(observed[rows] - 1))
        share = np.random.default_rng(self._seed).random(tuple(upper.shape))
        return self._shaped(lower + (upper - lower) * torch.from_numpy(share))

    def crps(self, y: Any) -> Array:
        """The continuous ranked probability score, E|Y − y| − E|Y − Y′|/2, by Monte Carlo."""
        self._require_numbers("crps")
        observed = self._encode(y)
        with seeded(spawn_seed(self._seed, 1, 1)):
            count = self._draws.count
            return self._shaped(
                self._gather(lambda m, rows: sampled_crps(m, observed[rows], count))
            )

    @property
    def probs(self) -> Array:
        """Class probabilities, (rows, classes). With several yes-or-no columns, those of yes."""
        self._require_classes("probs")
        mean = self._moments[0]
        if self._targets.kind == "binary" and self._targets.columns == 1:
            return torch.cat([1 - mean, mean], 1).numpy()
        return mean.numpy().copy()

    @property
    def labels(self) -> Array:
        """The most probable class of each row."""
        self._require_classes("labels")
        assert self._targets.classes is not None
        mean = self._moments[0]
        codes = (mean > 0.5).long() if self._targets.kind == "binary" else mean.argmax(1, True)
        return self._targets.classes[self._shaped(codes)]

    @property
    def entropy(self) -> Array:
        """The entropy of `probs` in nats: all the doubt about each label."""
        return self._shaped(self._entropies[0]).copy()

    @property
    def expected_entropy(self) -> Array:
        """The mean entropy of a draw: the part of `entropy` that more data would not reduce."""
        return self._shaped(self._entropies[1]).copy()

    @property
    def mutual_information(self) -> Array:
        """The rest of `entropy`: what a label would tell about the weights."""
        return self._shaped((self._entropies[0] - self._entropies[1]).clamp_min(0))

    def most_informative(self, count: int | None = None) -> Array:
        """The rows' positions, ordered by what labelling each would teach (BALD), most first.

        Each row is judged alone, so near-duplicates rank together.
        """
        information = self.mutual_information.reshape(len(self), -1).sum(1)
        order = np.argsort(-information, kind="stable")
        return order if count is None else order[: check_count("count", count)]

    def abstention(self, y: Any, by: str = "entropy") -> pd.DataFrame:
        """The `accuracy` on the rest as a share of rows is `abstained` on, the most doubtful first.

        `by` is "entropy" or "mutual_information", and `threshold` is its largest value answered.
        """
        check_choice("by", by, ("entropy", "mutual_information"))
        doubt, observed = getattr(self, by), self._encode(y).flatten()
        assert self._targets.classes is not None
        known = is_observed(observed).numpy()
        correct = self.labels.ravel()[known] == self._targets.classes[observed[known].long()]
        return abstention_curve(doubt.ravel()[known], correct)

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """The main results, with the index of `x`. Several targets each put their name in front."""
        targets = self._targets
        if targets.classes is None:
            names = "mean", "std", "epistemic_std", "aleatoric_std"
            results = {name: getattr(self, name) for name in names}
            results["lower"], results["upper"] = self.interval(level)
        else:
            several = targets.kind == "binary" and targets.columns > 1
            probs = [self.probs] if several else self.probs.T
            results = {"class": self.labels}
            results |= zip(
                (f"probability_{c}" for c in targets.classes[several:]), probs, strict=True
            )
            results |= {"entropy": self.entropy, "mutual_information": self.mutual_information}
        results = {name: values.reshape(len(self), -1) for name, values in results.items()}
        count = next(iter(results.values())).shape[1]
        prefixes = [f"{name}_" for name in targets.names or range(count)] if count > 1 else [""]
        columns = {
            prefix + name: values[:, place]
            for place, prefix in enumerate(prefixes)
            for name, values in results.items()
        }
        return pd.DataFrame(columns, index=self._index)

    def mean_draws(self) -> Array:
        """Each draw's `mean`, along a leading axis. A draw is one function of all the rows."""
        return self._by_draw(lambda mixture, _: mixture.means())

    def sample(self) -> Array:
        """A new observation from each draw, along a leading axis. Classes come as their index."""
        with seeded(spawn_seed(self._seed, 1, 0)):
            return self._by_draw(lambda mixture, _: mixture.sample())

    def log_likelihoods(self, y: Any) -> Array:
        """log p(y | draw), of shape (draws, rows)."""
        observed = self._encode(y)
        return self._by_draw(lambda mixture, rows: mixture.log_likelihoods(observed[rows]))

    @cached_property
    def _moments(self) -> tuple[Tensor, ...]:
        return self._gather(lambda mixture, _: torch.stack(mixture.moments(), 1)).unbind(1)

    @cached_property
    def _entropies(self) -> tuple[Tensor, ...]:
        if self._targets.classes is None:
            raise ValueError("entropies are for classifiers; a regression has epistemic_std")
        return self._gather(lambda mixture, _: torch.stack(mixture.entropies(), 1)).unbind(1)

    def _gather(self, compute: Callable[[Mixture, slice], Tensor]) -> Tensor:
        result, columns, done = None, self._targets.columns, 0
        keeps = self._draws.count * len(self) * columns <= KEPT_OUTPUTS
        kept = []
        with self._draws.running(len(self)):
            for rows, mixture in self._blocks or self._draws.mixtures(self._chunks(), columns):
                if (done := rows.stop) > len(self):
                    break
                part = compute(mixture, rows)
                if result is None:
                    result = part.new_empty(len(self), *part.shape[1:])
                result[rows] = part
                kept += [(rows, mixture)] * keeps
        if result is None or done != len(self):
            raise ValueError(f"the loader gave {len(self)} rows at first, and another number later")
        self._blocks = kept
        return result

    def _by_draw(self, compute: Callable[[Mixture, slice], Tensor]) -> Array:
        check_numbers(
            "a result for each draw", self._draws.count, len(self) * self._targets.columns
        )
        values = self._gather(lambda mixture, rows: compute(mixture, rows).transpose(0, 1))
        return self._shaped(values.transpose(0, 1), columns_axis=2).copy()

    def _shaped(self, values: Tensor, columns_axis: int = 1) -> Array:
        if self._targets.flat and values.shape[columns_axis:] == (1,):
            values = values.squeeze(columns_axis)
        return values.numpy()

    def _encode(self, y: Any) -> Tensor:
        self._check_rows(y)
        return self._targets.encode(y)

    def _require_numbers(self, name: str) -> None:
        if self._targets.classes is not None:
            raise ValueError(f"{name} is for numeric targets; a classifier has probs and labels")

    def _require_classes(self, name: str) -> None:
        if self._targets.classes is None:
            raise AttributeError(f"{name} is for classifiers; a regression has mean and interval")


def abstention_curve(doubt: Array, correct: Array) -> pd.DataFrame:
    order = np.argsort(doubt, kind="stable")
    answered = np.arange(1, len(order) + 1)
    curve = {
        "abstained": 1 - answered / len(order),
        "accuracy": correct[order].cumsum() / answered,
        "threshold": doubt[order],
    }
    # No threshold can part rows that are equally in doubt.
    table = pd.DataFrame(curve).drop_duplicates("threshold", keep="last")
    return table[::-1].reset_index(drop=True)


def sampled_crps(mixture: Mixture, y: Tensor, draws: int) -> Tensor:
    total, repeats = torch.zeros_like(y), math.ceil(CRPS_SAMPLES / draws)
    for _ in range(repeats):
        first, second = mixture.sample_each_row(), mixture.sample_each_row().sort(0).values
        total += (first - y).abs().mean(0) - _mean_gap(first, second) / 2
    return total / repeats


def _mean_gap(first: Tensor, ordered: Tensor) -> Tensor:
    """The mean of |a − b| over all pairs along axis 0, in O(T log T); `ordered` is sorted."""
    a, b = first.movedim(0, -1).contiguous(), ordered.movedim(0, -1).contiguous()
    count = b.shape[-1]
    below = torch.searchsorted(b, a)
    sums = torch.nn.functional.pad(b.cumsum(-1), (1, 0))
    gaps = a * (2 * below - count) - 2 * sums.gather(-1, below) + sums[..., -1:]
    return gaps.mean(-1) / count
