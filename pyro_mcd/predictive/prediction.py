"""What `Posterior.predict` returns."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_choice, check_count, check_fraction
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.turns import in_turn, takes_turns
from pyro_mcd.data.arrays import Array, check_same_rows
from pyro_mcd.data.targets import Targets
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.models.layout import cut_to
from pyro_mcd.predictive.abstention import abstention_curve, without_unseen
from pyro_mcd.predictive.crps import sampled_crps
from pyro_mcd.predictive.draws import Block
from pyro_mcd.predictive.given_outputs import UNKNOWN_NOISE, GivenOutputs
from pyro_mcd.predictive.joint import by_group_and_draw, over_draws
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.passes import Passes

# Class probabilities up to this many are kept from the first pass, so that they need no second.
KEPT_PROBABILITIES = 2**25


@takes_turns
class Prediction:
    r"""The predictive distribution of some rows, in your own units.

    You get one from `Posterior.predict`, or from `Prediction.from_outputs`. Its results are NumPy
    arrays. Unless they say otherwise, they are shaped like the targets, as (rows,), (rows,
    columns) or, for an image, (rows, height, width). For a categorical likelihood, the mean and the
    standard deviations are those of the one-hot label, and are shaped like `probs`. Where a
    loader's batches of sequences differ in length, results are padded at their ends with NaN.

    Each of the T draws gives a row's observation a mean and a variance, written
    :math:`\mu_t` and :math:`s_t^2`. The variance of the mixture then splits into two parts:

    .. math::

        \mu = \frac{1}{T} \sum_t \mu_t

        \sigma_\mathrm{epistemic}^2 = \frac{1}{T} \sum_t (\mu_t - \mu)^2

        \sigma_\mathrm{aleatoric}^2 = \frac{1}{T} \sum_t s_t^2

    Every result is computed when you first ask for it, from the same draws, and a block of rows at
    a time. The outputs of the draws are kept in memory only if they are few, and those of an image
    or a sequence never are. A prediction has its own copy of the rows, and can be pickled.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> posterior = mcd.fit(x, y, guide="gp")
        >>> prediction = posterior.predict([[-1.0], [1.0]])
        >>> prediction.mean.round(), prediction.aleatoric_std.round(1)
        (array([-3.,  3.]), array([0.5, 0.5]))
    """

    def __init__(self, passes: Passes, targets: Targets, seed: int, index: pd.Index | None) -> None:
        self._passes, self._targets, self._seed, self._index = passes, targets, seed, index
        self._classes: list[Tensor] = []
        self._knows_noise = True

    @classmethod
    @in_turn()
    @torch.inference_mode(False)
    def from_outputs(
        cls,
        outputs: Any,
        likelihood: str | Likelihood,
        *,
        noise: float | Sequence[float] | None = None,
        held_out: tuple[Any, Any] | None = None,
        class_axis: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Make a prediction from many draws of one output of a network, such as `sample` gives.

        A likelihood for numbers needs its noise, unless the network predicts that. Without it,
        you get only `mean`, `epistemic_std`, `mean_draws` and `interval(noise=False)`.

        Args:
            outputs: a tensor or array of shape (draws, rows, ...). They are logits for labels, log
                rates for counts, and means for numbers, followed by log scales if the likelihood
                is heteroscedastic.
            likelihood: one of the names that `fit` takes, or a `Likelihood` that you have trained.
            noise: the scale of the noise, or one for each column. A Gaussian's is its standard
                deviation.
            held_out: in place of `noise`, the pair (outputs, y) of some other rows, to which the
                likelihood's parameters are fitted. They also show how a predicted noise is stated.
            class_axis: where an image or a sequence has its classes, counted without the draws.
            seed: for the results that are sampled.

        Returns:
            A `Prediction`, whose classes are the indices of the logits.

        Examples:
            >>> import pyro_mcd as mcd
            >>> logits = [[[9.0, 0.0]], [[0.0, 9.0]]]  # Two draws disagree about one row.
            >>> mcd.Prediction.from_outputs(logits, "categorical").mutual_information.round(2)
            array([0.69])
            >>> mcd.Prediction.from_outputs([[1.0], [7.0]], "gaussian", noise=4.0).std
            array([5.])
        """
        seed = check_count("seed", seed, minimum=0)
        given = GivenOutputs(outputs, likelihood, class_axis, seed)
        knows_noise = given.find_noise(noise, held_out)
        prediction = cls(Passes(given, (), given.rows, given.targets), given.targets, seed, None)
        prediction._knows_noise = knows_noise
        return prediction

    def __len__(self) -> int:
        return self._passes.rows

    def __repr__(self) -> str:
        return f"Prediction(rows={len(self)}, draws={self._passes.draws.count})"

    @property
    def mean(self) -> Array:
        """The expected observation, shaped like the targets. For a categorical it is `probs`."""
        return self.probs if self._targets.kind == "class" else self._like_mean(self._moments[0])

    @property
    def std(self) -> Array:
        """The standard deviation of a new observation, shaped like `mean`.

        Its square is the sum of the squares of `epistemic_std` and `aleatoric_std`.
        """
        self._require_noise()
        return self._like_mean((self._moments[1] + self._moments[2]).sqrt())

    @property
    def epistemic_std(self) -> Array:
        """The spread between the draws' means, shaped like `mean`. More data would reduce it."""
        return self._like_mean(self._moments[1].sqrt())

    @property
    def aleatoric_std(self) -> Array:
        """The spread of the noise, shaped like `mean`. More data would not reduce it."""
        self._require_noise()
        return self._like_mean(self._moments[2].sqrt())

    def interval(self, level: float = 0.9, *, noise: bool = True) -> tuple[Array, Array]:
        """Give the central interval of each row, from the quantiles of the mixture.

        Args:
            level: the probability that the interval holds.
            noise: whether the interval is for a new observation, which needs numeric targets. If
                False, it is for the function itself, and comes from the quantiles of `mean_draws`.

        Returns:
            The pair (lower, upper), each shaped like `mean`.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> lower, upper = posterior.predict(x).interval(0.9)
            >>> print(((lower <= y) & (y <= upper)).mean().round(1))
            0.9
        """
        if noise:
            self._require_numbers("interval")
            self._require_noise()
        tail = (1 - check_fraction("level", level)) / 2
        lower, upper = self._passes.by_element(lambda mixture: mixture.interval(tail, noise))
        return self._like_mean(lower), self._like_mean(upper)

    def log_prob(self, y: Any, joint: bool = True) -> Array:
        r"""Give the log predictive density, or log probability, of each row's target.

        .. math::

            \log p(y \mid x) = \log \frac{1}{T} \sum_{t=1}^{T} p(y \mid x, w_t)

        With few draws T, this is biased low in the tails. Where the fit has curvature, Gaussian
        and Student-t densities integrate over it, so the result differs a little from the one that
        `log_likelihoods` implies.

        Args:
            y: the targets of these rows. NaN, or the ignored label, masks an element.
            joint: whether to score each row's target as a whole, or else each element alone.

        Returns:
            If `joint`, an array of shape (rows,), in nats, which is 0 for a row that is wholly
            masked. It has every term that a hand-written model has for the row. Otherwise the
            array is shaped like the targets, and is NaN at the elements that are masked.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> likely, unlikely = posterior.predict([[1.0], [1.0]]).log_prob([3.0, 6.0])
            >>> print(likely > -1, unlikely < -10)
            True True
        """
        observed = self._encode(y)

        def compute(block: Block) -> list[Tensor]:
            if joint:
                return [block.mixture.log_prob(block.log_likelihood(observed[block.rows]))]
            targets = block.masks(observed[block.rows])
            terms = block.mixture.element_log_probs(targets)
            return [terms.where(targets.observed_among(terms.shape), math.nan)]

        (terms,) = self._passes.over(compute)
        return terms.numpy() if joint else self._like_y(terms)

    def joint_log_prob(self, y: Any, groups: Any) -> Array:
        r"""Give the log density of each group's targets together.

        One draw of the function has to explain a whole group S, so this score can tell doubt about
        the function from noise, which `log_prob` cannot:

        .. math::

            \log \frac{1}{T} \sum_{t=1}^{T} \prod_{n \in S} p(y_n \mid f_t)

        The Gaussian that curvature adds is integrated out. Any other spread is sampled, so the
        result errs low if that spread is larger than the noise. More draws then raise it.

        Args:
            y: the rows' targets, as for `log_prob`.
            groups: a label for each row. About ten rows that lie close together make a good group.

        Returns:
            One number for each group, in the sorted order of their labels.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> prediction = mcd.fit(x, y, guide="gp").predict(np.full((2, 1), 30.0))
            >>> high, low = prediction.mean + np.array([1, -1]) * prediction.epistemic_std
            >>> together = prediction.joint_log_prob([high, high], groups=[0, 0])
            >>> apart = prediction.joint_log_prob([high, low], groups=[0, 0])
            >>> print(together > apart)  # Equal inputs share their error.
            [ True]
        """
        return over_draws(self.joint_terms(y, groups)).numpy()

    def joint_terms(self, y: Any, groups: Any) -> Tensor:
        """Each group's log density under each draw.

        :meta private:
        """
        observed = self._encode(y)
        check_numbers("a result for each draw", self._passes.draws.count, len(self))
        terms = self._passes.over(
            lambda block: block.mixture.joint_terms(block.log_likelihood(observed[block.rows]))
        )
        return by_group_and_draw(groups, *terms)

    def pit(self, y: Any) -> Array:
        r"""Give the probability integral transform (PIT) of each numeric target.

        .. math::

            u = P(Y \le y \mid x)

        Here Y is a new observation. If the predictions are calibrated, u is uniform between 0 and
        1. For counts it is drawn at random from within the step that the CDF takes at y.

        Args:
            y: the targets of these rows.

        Returns:
            An array shaped like the targets, which is NaN where they are masked.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> posterior.predict([[1.0], [1.0]]).pit([0.0, 6.0]).round(2)  # Too low, and too high.
            array([0., 1.])
        """
        self._require_numbers("pit")
        observed = self._unmasked(y)
        if self._targets.kind != "count":
            return self._like_y(*self._passes.by_element(lambda m, y: [m.cdf(y)], observed))
        lower, upper = self._passes.by_element(lambda m, y: [m.cdf(y - 1), m.cdf(y)], observed)
        share = np.random.default_rng(spawn_seed(self._seed, 1, 2)).random(tuple(upper.shape))
        return self._like_y(lower + (upper - lower) * torch.from_numpy(share))

    def crps(self, y: Any) -> Array:
        r"""Give the continuous ranked probability score (CRPS) of each numeric target.

        .. math::

            \mathrm{CRPS} = \mathbb{E} |Y - y| - \frac{1}{2} \mathbb{E} |Y - Y'|

        Here Y and Y′ are independent new observations, and the expectations are estimated by
        sampling. The score is in the targets' units, and lower is better.

        Args:
            y: the targets of these rows.

        Returns:
            An array shaped like the targets, which is NaN where they are masked.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> print(posterior.predict(x).crps(y).mean().round(1))
            0.3
        """
        self._require_numbers("crps")
        observed, count = self._unmasked(y), self._passes.draws.count
        with seeded(spawn_seed(self._seed, 1, 1)):
            (scores,) = self._passes.by_element(lambda m, y: [sampled_crps(m, y, count)], observed)
        return self._like_y(scores)

    @property
    def probs(self) -> Array:
        """The class probabilities, of shape (rows, classes), in the order of `Posterior.classes`.

        For an image or a sequence, they are shaped like the network's logits. With several
        yes-or-no targets in a row, they are those of yes, and are shaped like the targets.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> x = np.linspace(-2, 2, 100)[:, None]
            >>> y = np.where(x[:, 0] > 0, "warm", "cold")
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.05), lengthscale=1.0, steps=200)
            >>> posterior = mcd.fit(x, y, guide="dropout", **settings)
            >>> posterior.classes.tolist()
            ['cold', 'warm']
            >>> posterior.predict([[-2.0], [2.0]]).probs.round()
            array([[1., 0.],
                   [0., 1.]])
        """
        self._require_classes("probs")
        if not self._classes and self._targets.kind == "class" and self._passes.keeps:
            # The entropies can wait, since they will not run the model again.
            return self._like_mean(self._mean)
        if not self._classes[4:]:
            self._summarise_classes(with_probs=True)
        probs, targets = self._classes[4], self._targets
        if targets.kind == "class":
            return self._like_mean(probs)
        return (
            probs[:, 0].numpy().copy() if probs.shape[1:] == (1, 2) else self._like_y(probs[..., 1])
        )

    @property
    def labels(self) -> Array:
        """The most probable class of each element, as your own labels, shaped like the targets.

        Padding has the ignored label.
        """
        self._require_classes("labels")
        return self._targets.labels_of(self._class_summary[0])

    @property
    def confidence(self) -> Array:
        """The probability of each element's most probable class, shaped like the targets."""
        self._require_classes("confidence")
        return self._like_y(self._class_summary[1])

    @property
    def entropy(self) -> Array:
        r"""All the doubt about each label, in nats, shaped like the targets.

        It is the entropy of the class probabilities π, which are the mean of the draws' own:

        .. math::

            H(\pi) = -\sum_k \pi_k \log \pi_k
        """
        return self._like_y(self._class_summary[2])

    @property
    def expected_entropy(self) -> Array:
        """The part of `entropy` that more data would not reduce, shaped like the targets.

        It is the mean, over the draws, of the entropy of each draw's class probabilities.
        """
        return self._like_y(self._class_summary[3])

    @property
    def mutual_information(self) -> Array:
        r"""The part of `entropy` that more data would reduce, shaped like the targets.

        It is what a row's label would tell about the weights. If draw t of T gives the class
        probabilities :math:`\pi_t`, and H is the entropy, then

        .. math::

            I = H \left( \frac{1}{T} \sum_t \pi_t \right) - \frac{1}{T} \sum_t H(\pi_t)
        """
        return np.maximum(self.entropy - self.expected_entropy, 0)

    def most_informative(self, count: int | None = None) -> Array:
        """Rank the rows by how much their labels would teach a classifier.

        The ranking is by `mutual_information`, summed over a row's targets, which is known as
        BALD. Each row is judged alone, so rows that are nearly the same rank together.

        Args:
            count: how many rows to return. By default it returns them all.

        Returns:
            The rows' positions, of shape (count,), with the most informative first.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> x = np.linspace(-2, 2, 100)[:, None]
            >>> y = np.where(x[:, 0] > 0, "warm", "cold")
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.05), lengthscale=1.0, steps=200)
            >>> posterior = mcd.fit(x, y, guide="dropout", **settings)
            >>> posterior.predict([[-1.5], [0.0], [1.5]]).most_informative(1)
            array([1])
        """
        information = np.nansum(self.mutual_information.reshape(len(self), -1), 1)
        order = np.argsort(-information, kind="stable")
        return order if count is None else order[: check_count("count", count)]

    def abstention(self, y: Any, by: str = "entropy") -> pd.DataFrame:
        """Show how a classifier's accuracy changes as it declines its most doubtful rows.

        Args:
            y: the true labels of these rows. They may include classes that training never had.
                Any answer to such a row is wrong, so the curve shows how well those are declined.
            by: the measure of doubt, which is "entropy" or "mutual_information".

        Returns:
            A DataFrame with a row for each `threshold`, the most doubt that is still answered.
            `abstained` is the share of rows that are declined, and `accuracy` is that on the rest.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> x = np.linspace(-2, 2, 100)[:, None]
            >>> y = np.where(x[:, 0] > 0, "warm", "cold")
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.05), lengthscale=1.0, steps=200)
            >>> posterior = mcd.fit(x, y, guide="dropout", **settings)
            >>> prediction = posterior.predict([[-1.5], [0.2], [1.5]])
            >>> curve = prediction.abstention(["cold", "cold", "warm"])
            >>> curve[["abstained", "accuracy"]].round(2)
               abstained  accuracy
            0       0.00      0.67
            1       0.33      1.00
            2       0.67      1.00
        """
        check_choice("by", by, ("entropy", "mutual_information"))
        doubt, codes = getattr(self, by), self._class_summary[0]
        check_same_rows(y, len(self), self._index)
        y, is_unseen = without_unseen(y, self._targets, codes.numel())
        observed = cut_to(self._unmasked(y), codes.shape)
        known = ~observed.isnan().flatten().numpy()
        correct = (codes == observed).flatten().numpy() & ~is_unseen
        return abstention_curve(doubt.ravel()[known], correct[known])

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """Gather the main results in a table.

        Args:
            level: the probability of the interval, for numeric targets.

        Returns:
            A DataFrame with a row for each row of `x`, and with its index. Numeric targets get the
            columns in the example. Classes get `class`, a probability for each class, `entropy`
            and `mutual_information`. With several targets, each puts its name before its columns.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> list(posterior.predict(x).to_frame().columns)
            ['mean', 'std', 'epistemic_std', 'aleatoric_std', 'lower', 'upper']
        """
        targets = self._targets
        if targets.layout is not None:
            raise ValueError(
                "a table cannot hold images or sequences; take mean, labels and the like"
            )
        if targets.classes is None:
            tail = (1 - check_fraction("level", level)) / 2
            # One pass gives both, since many rows' draws are not kept.
            *self._moments, lower, upper = self._passes.by_element(
                lambda mixture: [*mixture.moments(), *mixture.interval(tail, True)]
            )
            names = "mean", "std", "epistemic_std", "aleatoric_std"
            results = {name: getattr(self, name) for name in names}
            results["lower"], results["upper"] = self._like_mean(lower), self._like_mean(upper)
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
        """Give the expected observation under each draw. A draw is one function of all the rows.

        Returns:
            An array shaped like `mean`, with a leading axis for the draws.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> posterior.predict(x, draws=50).mean_draws().shape
            (50, 200)
        """
        return self._like_mean(self._by_draw(lambda mixture: mixture.means()))

    def sample(self) -> Array:
        """Draw a new observation, with its noise, from each draw. Every call gives the same.

        Returns:
            An array shaped like the targets, with a leading axis for the draws. Classes come as
            their index in `Posterior.classes`.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> samples = posterior.predict([[1.0]], draws=2000).sample()
            >>> print(samples.shape, samples.std().round(1))
            (2000, 1) 0.5
        """
        self._require_noise()
        with seeded(spawn_seed(self._seed, 1, 0)):
            return self._like_y(self._by_draw(lambda mixture: mixture.sample()))

    def log_likelihoods(self, y: Any) -> Array:
        """Give the log-likelihood of each row's target under each draw.

        Args:
            y: the targets of these rows.

        Returns:
            An array of shape (draws, rows), which is 0 for a row that is wholly masked.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> posterior.predict(x, draws=50).log_likelihoods(y).shape
            (50, 200)
        """
        observed = self._encode(y)
        check_numbers("a result for each draw", self._passes.draws.count, len(self))
        (terms,) = self._passes.over(
            lambda b: [b.mixture.log_likelihoods(b.log_likelihood(observed[b.rows])).T]
        )
        return terms.T.numpy().copy()

    def masks(self, y: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The encoded targets, which of their elements are observed, and which rows are scored.

        :meta private:
        """
        encoded = self._encode(y)

        def compute(block: Block) -> list[Tensor]:
            targets = block.masks(encoded[block.rows])
            return [targets.is_observed, targets.is_scored]

        observed, scored = self._passes.over(compute)
        return encoded, observed, scored

    @property
    def passes(self) -> Passes:
        """:meta private:"""
        return self._passes

    @cached_property
    def _mean(self) -> Tensor:
        return self._passes.over(lambda block: [block.mixture.mean()])[0]

    @cached_property
    def _moments(self) -> list[Tensor]:
        return self._passes.over(lambda block: block.mixture.moments())

    @property
    def _class_summary(self) -> list[Tensor]:
        if self._targets.classes is None:
            raise ValueError("entropies are for classifiers; a regression has epistemic_std")
        if not self._classes:
            self._summarise_classes(with_probs=False)
        return self._classes

    def _summarise_classes(self, with_probs: bool) -> None:
        """The code, confidence, entropy, expected entropy and perhaps the probabilities."""

        def compute(block: Block) -> list[Tensor]:
            probs, expected_entropy = block.mixture.classes()
            confidence, codes = probs.max(-1)
            entropy, numbers = torch.special.entr(probs).sum(-1), len(self) * probs[0].numel()
            found = [each.double() for each in (codes, confidence, entropy, expected_entropy)]
            if with_probs:
                check_numbers("the probabilities", 1, numbers)
            return [*found, probs] if with_probs or numbers <= KEPT_PROBABILITIES else found

        self._classes = self._passes.over(compute)

    def _by_draw(self, function: Callable[[Mixture], Tensor]) -> Tensor:
        check = partial(check_numbers, "a result for each draw", self._passes.draws.count)
        check(len(self) * self._targets.columns)  # The exact size takes a block's work to find.
        check(len(self) * self._passes.row_size())
        (values,) = self._passes.over(lambda block: [function(block.mixture).transpose(0, 1)])
        return values.transpose(0, 1)

    def _like_y(self, values: Tensor) -> Array:
        return self._targets.like_targets(values).numpy().copy()

    def _like_mean(self, values: Tensor) -> Array:
        return self._targets.like_means(values).numpy().copy()

    def _encode(self, y: Any) -> Tensor:
        self._require_noise()
        check_same_rows(y, len(self), self._index)
        return self._targets.encode(y)

    def _unmasked(self, y: Any) -> Tensor:
        """The targets as real numbers, with NaN wherever they are masked."""
        encoded, observed, _ = self.masks(y)
        return encoded.double().where(observed, math.nan)

    def _require_noise(self) -> None:
        if not self._knows_noise:
            raise ValueError(UNKNOWN_NOISE)

    def _require_numbers(self, name: str) -> None:
        if self._targets.classes is not None:
            raise ValueError(f"{name} is for numeric targets; a classifier has probs and labels")

    def _require_classes(self, name: str) -> None:
        if self._targets.classes is None:
            raise AttributeError(f"{name} is for classifiers; a regression has mean and interval")
