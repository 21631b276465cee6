"""What `Posterior.predict` returns for an image or a sequence."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_choice, check_fraction
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.turns import takes_turns
from pyro_mcd.data.arrays import Array
from pyro_mcd.models.batch import Batch
from pyro_mcd.models.layout import IGNORED, Layout, is_observed
from pyro_mcd.predictive.abstention import abstention_curve
from pyro_mcd.predictive.crps import sampled_crps
from pyro_mcd.predictive.dense_draws import DenseDraws, element_log_likelihoods
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.prediction import Prediction

# Class probabilities up to this many are kept from the first pass, so that they need no second.
KEPT_PROBABILITIES = 2**25
# Quantiles take every draw of an element, for this many numbers at a time.
MIXED_NUMBERS = 2**20

Results = dict[str, Tensor]


@takes_turns
class DensePrediction(Prediction):
    """The `Prediction` that you get when each row's target is an image or a sequence.

    Its results have the targets' shape, such as (rows, height, width), with a value for each
    element. So do the `Prediction.entropy`, `Prediction.expected_entropy` and
    `Prediction.mutual_information` that it inherits.

    Means, probabilities and entropies accumulate over the draws, so memory does not grow with them.
    Where a loader's batches differ in size, results are padded at their ends with NaN.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> images = torch.randn(16, 1, 8, 8)
        >>> masks = (images[:, 0] > -0.5).long() + (images[:, 0] > 0.5).long()  # Three classes.
        >>> net = torch.nn.Conv2d(1, 3, kernel_size=3, padding=1)
        >>> posterior = mcd.fit(images, masks, net=net, drop_rate=0.05, lengthscale=1.0, steps=20)
        >>> prediction = posterior.predict(images[:2], draws=20)
        >>> prediction.probs.shape, prediction.labels.shape, prediction.entropy.shape
        ((2, 3, 8, 8), (2, 8, 8), (2, 8, 8))
    """

    _draws: Any

    @property
    def _layout(self) -> Layout:
        assert self._targets.layout is not None
        return self._targets.layout

    @property
    def mean(self) -> Array:
        """The expected value of each element. For a categorical likelihood it is `probs`."""
        return self.probs if self._targets.kind == "class" else self._summary["mean"].numpy().copy()

    @property
    def std(self) -> Array:
        """The standard deviation of a new observation of each element.

        A categorical likelihood has none of the three standard deviations, but has the entropies.
        """
        return np.hypot(self.epistemic_std, self.aleatoric_std)

    @property
    def epistemic_std(self) -> Array:
        """The spread between the draws' means at each element. More data would reduce it."""
        return self._spread("between")

    @property
    def aleatoric_std(self) -> Array:
        """The spread of the noise at each element. More data would not reduce it."""
        return self._spread("within")

    @property
    def probs(self) -> Array:
        """The class probabilities, shaped like the network's logits.

        For yes-or-no targets, they are the probabilities of yes.
        """
        self._require_classes("probs")
        if self._targets.kind == "binary":
            return self._summary["mean"].numpy().copy()
        summary = self.__dict__.get("_summary", {})
        if "probs" not in summary:
            summary = self._summary = self._pass(partial(self._classes, keeps=True))
        return self._layout.as_output(summary["probs"]).numpy().copy()

    @property
    def labels(self) -> Array:
        """The index of the most probable class of each element. Padding has the ignored label."""
        self._require_classes("labels")
        return self._summary["label"].nan_to_num(self._targets.ignore_index).long().numpy()

    @property
    def confidence(self) -> Array:
        """The probability of each element's most probable class, shaped like the targets."""
        self._require_classes("confidence")
        return self._summary["confidence"].numpy().copy()

    def log_prob(self, y: Any, joint: bool = True) -> Array:
        """Give the log predictive density, or log probability, of the targets.

        Args:
            y: the targets of these rows.
            joint: whether to score each row's target as a whole, or else each element alone.

        Returns:
            An array of shape (rows,) if `joint`. Otherwise it is shaped like the targets, and is
            NaN at the elements that are ignored.
        """
        if joint:
            terms = torch.from_numpy(self.log_likelihoods(y))
            return (terms.logsumexp(0) - math.log(len(terms))).numpy()
        observed = self._encode(y)

        def block(rows: slice, x: Batch) -> Results:
            total = torch.tensor(-math.inf)
            for terms in self._terms(rows, x, observed):
                total = total.logaddexp(terms)
            known = is_observed(_part(observed[rows], total.shape))
            return {"terms": (total - math.log(self._draws.count)).where(known, math.nan)}

        return self._pass(block)["terms"].numpy()

    def log_likelihoods(self, y: Any) -> Array:
        """Give the log-likelihood of each row's whole target under each draw.

        Args:
            y: the targets of these rows.

        Returns:
            An array of shape (draws, rows).
        """
        observed = self._encode(y)

        def block(rows: slice, x: Batch) -> Results:
            sums = [terms.flatten(1).sum(1) for terms in self._terms(rows, x, observed)]
            return {"terms": torch.stack(sums, 1)}

        return self._pass(block)["terms"].T.numpy()

    def interval(self, level: float = 0.9, *, noise: bool = True) -> tuple[Array, Array]:
        """Give the central interval of each element, if the targets are numbers.

        Args:
            level, noise: as for `Prediction.interval`.

        Returns:
            The pair (lower, upper), each shaped like the targets.
        """
        self._require_numbers("interval")
        tail = (1 - check_fraction("level", level)) / 2
        ends = self._mixed(lambda m, _: torch.stack(m.interval(tail, noise), -1))
        return ends[..., 0].numpy(), ends[..., 1].numpy()

    def pit(self, y: Any) -> Array:
        """Give the predictive CDF at each element, as `Prediction.pit` does for each row.

        Args:
            y: the numeric targets of these rows.

        Returns:
            An array shaped like the targets, which is NaN where they are.
        """
        self._require_numbers("pit")
        step = float(self._targets.kind == "count")
        cdfs = self._mixed(lambda m, y: torch.stack([m.cdf(y - step), m.cdf(y)], -1), y).numpy()
        share = np.random.default_rng(spawn_seed(self._seed, 1, 2)).random(cdfs.shape[:-1])
        return cdfs[..., 0] + (cdfs[..., 1] - cdfs[..., 0]) * share

    def crps(self, y: Any) -> Array:
        """Give the CRPS of each element, as `Prediction.crps` does for each row.

        Args:
            y: the numeric targets of these rows.

        Returns:
            An array shaped like the targets, which is NaN where they are.
        """
        self._require_numbers("crps")
        with seeded(spawn_seed(self._seed, 1, 1)):
            scores = self._mixed(lambda m, y: sampled_crps(m, y, self._draws.count)[..., None], y)
        return scores[..., 0].numpy()

    def most_informative(self, count: int | None = None) -> Array:
        """Rank the rows by the sum of their elements' mutual information.

        Args:
            count: how many rows to return. By default it returns them all.

        Returns:
            The rows' positions, of shape (count,), with the most informative first.
        """
        information = np.nansum(self.mutual_information.reshape(len(self), -1), 1)
        return np.argsort(-information, kind="stable")[:count]

    def abstention(self, y: Any, by: str = "entropy") -> pd.DataFrame:
        """Show how the accuracy changes as the most doubtful elements are declined.

        Args:
            y, by: as for `Prediction.abstention`.

        Returns:
            A DataFrame with the columns `abstained`, `accuracy` and `threshold`.
        """
        check_choice("by", by, ("entropy", "mutual_information"))
        doubt, observed = getattr(self, by), self._encode(y)
        known = is_observed(observed).numpy()
        return abstention_curve(doubt[known], (self.labels == observed.numpy())[known])

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """Refuse, because a table cannot hold images or sequences.

        Args:
            level: not used.

        Raises:
            ValueError: always.
        """
        raise ValueError("a table cannot hold images or sequences; take mean, labels and the like")

    def mean_draws(self) -> Array:
        """Give the expected value of each element under each draw.

        Returns:
            An array shaped like `mean`, with a leading axis for the draws.
        """
        if self._targets.kind != "class":
            return self._each_draw(lambda observation: observation.mean)
        return self._each_draw(lambda observation: self._layout.as_output(observation.probs))

    def sample(self) -> Array:
        """Draw a new target from each draw. Classes come as their index.

        Returns:
            An array shaped like the targets, with a leading axis for the draws.
        """
        with seeded(spawn_seed(self._seed, 1, 0)):
            return self._each_draw(lambda observation: observation.sample().double())

    def squared_probs(self) -> Array:
        """Σ p² over each element's classes, which the Brier score needs.

        :meta private:
        """
        return self._summary["squares"].numpy()

    @cached_property
    def _summary(self) -> Results:
        return self._pass(self._classes if self._targets.kind == "class" else self._numbers)

    @cached_property
    def _entropies(self) -> tuple[Tensor, ...]:
        if self._targets.classes is None:
            raise ValueError("entropies are for classifiers; a regression has epistemic_std")
        return self._summary["entropy"], self._summary["expected_entropy"]

    def _spread(self, name: str) -> Array:
        if self._targets.kind == "class":
            raise ValueError("dense classes have entropy and mutual_information, and no std")
        return self._summary[name].sqrt().numpy()

    def _classes(self, rows: slice, x: Batch, keeps: bool = False) -> Results:
        total: Any = 0.0
        entropy: Any = 0.0
        axis, is_standard = self._layout.axis, self._draws.has_plain_logits
        for output, observer in self._draws.outputs(x, rows.start):
            if is_standard and axis is not None:  # Along the axis where they lie, which is faster.
                logs = self._layout.by_element(output.log_softmax(axis))
            else:
                logs = observer(output).logits
            probs = logs.exp()
            entropy -= logs.clamp_min_(-1e30).mul_(probs).sum(-1).double()
            total += probs
        probs = total.div_(self._draws.count)
        if keeps:
            check_numbers("the probabilities", 1, len(self) * probs[0].numel())
        confidence, label = probs.max(-1)
        results = {
            "entropy": torch.special.entr(probs).sum(-1).double(),
            "expected_entropy": entropy / self._draws.count,
            "label": label.double(),
            "confidence": confidence.double(),
            "squares": torch.linalg.vector_norm(probs, dim=-1).square().double(),
        }
        is_small = len(self) * probs[0].numel() <= KEPT_PROBABILITIES
        return results | ({"probs": probs} if keeps or is_small else {})

    def _numbers(self, rows: slice, x: Batch) -> Results:
        mean: Any = 0.0
        squares = within = entropy = mean
        is_binary = self._targets.kind == "binary"
        for done, observation in enumerate(self._draws.observations(x, rows.start, True), 1):
            gap = observation.mean - mean  # Welford's update, which loses no digits to an offset.
            mean, squares = mean + gap / done, squares + gap.square() * (1 - 1 / done)
            within = within + observation.variance
            entropy = entropy + (observation.entropy() if is_binary else 0)
        count = self._draws.count
        results = {"mean": mean, "between": squares / count, "within": within / count}
        if not is_binary:
            return results
        both = torch.stack([1 - mean, mean], -1)
        return results | {
            "entropy": torch.special.entr(both).sum(-1),
            "expected_entropy": entropy / count,
            "label": (mean > 0.5).double(),
            "confidence": both.amax(-1),
            "squares": both.square().sum(-1),
        }

    def _terms(self, rows: slice, x: Batch, observed: Tensor) -> Any:
        for observation in self._draws.observations(x, rows.start, self._targets.kind != "class"):
            y = _part(observed[rows], observation.batch_shape)
            yield element_log_likelihoods(
                observation, y.to(getattr(observation, "logits", y).device)
            )

    def _mixed(self, compute: Callable[[Mixture, Tensor], Tensor], y: Any = None) -> Tensor:
        """For results that need all the draws of an element. They have one more axis at the end."""
        observed = None if y is None else self._encode(y)

        def block(rows: slice, x: Batch) -> Results:
            drawn = [
                (self._layout.by_element(o).cpu(), f) for o, f in self._draws.outputs(x, rows.start)
            ]
            shape = drawn[0][0].shape[:-1]
            own = torch.zeros(shape) if observed is None else _part(observed[rows], shape)
            flat, size = own.reshape(1, -1).double(), max(1, MIXED_NUMBERS // len(drawn))
            drawn, found = [(o.reshape(1, -1, o.shape[-1]), f) for o, f in drawn], []
            for at in range(0, flat.shape[1], size):
                each = [f(o[:, at : at + size].mT.flatten(1).double(), True) for o, f in drawn]
                mixture = Mixture([part.expand((1, *part.batch_shape)) for part in each])
                found.append(compute(mixture, flat[:, at : at + size].nan_to_num(1))[0])
            values = torch.cat(found).view(*shape, -1)
            return {"values": values.where(~own.isnan()[..., None], math.nan)}

        return self._pass(block, held=self._draws.count)["values"]

    def _each_draw(self, compute: Callable[[Any], Tensor]) -> Array:
        def block(rows: slice, x: Batch) -> Results:
            found: list[Tensor] = []
            for observation in self._draws.observations(x, rows.start, True):
                found.append(compute(observation))
                check_numbers(
                    "a result for each draw", self._draws.count, len(self) * found[0][0].numel()
                )
            return {"values": torch.stack(found, 1)}

        return self._pass(block)["values"].transpose(0, 1).numpy()

    def _pass(self, compute: Callable[[slice, Batch], Results], held: int = 1) -> Results:
        draws: DenseDraws = self._draws
        each = [
            {name: values.cpu() for name, values in compute(rows, x).items()}
            for rows, x in draws.blocks(self._chunks(), held)
        ]
        names = [name for name in each[0] if all(name in results for results in each)]
        joined = {name: _padded([results.pop(name) for results in each]) for name in names}
        if len(joined[names[0]]) != len(self):
            raise ValueError(f"the loader gave {len(self)} rows at first, and another number later")
        return joined

    def _shaped(self, values: Tensor, columns_axis: int = 1) -> Array:
        return values.numpy()


def _padded(blocks: Sequence[Tensor]) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(block.shape[1:] for block in blocks), strict=True)]
    whole, done = blocks[0].new_full((sum(map(len, blocks)), *shape), math.nan), 0
    for block in blocks:
        whole[(slice(done, done := done + len(block)), *map(slice, block.shape[1:]))] = block
    return whole


def _part(y: Tensor, shape: Sequence[int]) -> Tensor:
    """Targets that are padded to the longest batch, cut to this one."""
    part = y[tuple(map(slice, shape))]
    if part.shape != tuple(shape) or is_observed(part).sum() != is_observed(y).sum():
        raise ValueError(
            f"y has elements of the shape {tuple(y.shape[1:])}, but the network gives "
            f"{tuple(shape[1:])}. Pad shorter targets at their ends with {IGNORED}, or NaN."
        )
    return part
