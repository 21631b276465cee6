"""What `compare` returns."""

from pyro_mcd.evaluation.results import Results
from pyro_mcd.plotting.report import Report


class Comparison(Results):
    """Several guides, fitted to the same splits and scored on the rows that each held out.

    You get one from `compare`, and do not construct it yourself. Printing it shows the verdict and
    one table.

    Attributes:
        table: a DataFrame with a row for each guide, and the columns that are listed below.
        best: the name of the guide with the highest held-out log density.
        verdict: at most 90 words on which guide to take, the evidence, and the main caveat. It sets
            aside guides that predict clearly worse, first under the shift of `away` and then on the
            folds, and those that are clearly further from the `reference`. Of the rest it takes the
            best predictor.
        away: the same comparison on the splits that were given as `away`, or None. Its own verdict
            gives no advice.
        posteriors: for each guide's name, a list of its `Posterior` on each split.
        test_rows: for each split, the positions of the rows that it held out.
        notices: the messages about what was decided, or went wrong, on the way.
        options: the settings that were asked for.

    Columns:
        log_density, log_density_se: the mean log density of a held-out row, and its standard
            error. Higher is better.
        difference, difference_se: the paired difference from the best guide, and its standard
            error.
        within_noise: whether the 95% interval of that difference reaches zero. It is missing if
            there is only one split.
        joint_log_density, joint_log_density_se: the log density of groups of about ten
            neighbouring rows, per row, and its standard error. See `Prediction.joint_log_prob`.
        rmse, crps: for numeric targets, the root mean square error and the mean CRPS.
        coverage, width: for numeric targets, how often the interval at `level` holds the target,
            and its mean width.
        accuracy, brier, ece: for classes, the accuracy, the Brier score summed over the classes,
            and the expected calibration error in ten equal bins.
        elbo_log_likelihood, elbo_kl: the ELBO's two terms, averaged over the last 5% of the
            steps. They are never used to rank.
        log_marginal_likelihood: that of the Gaussian process, averaged over the splits.
        r_hat: the worst R-hat of a sampler on any split.
        converged: whether a sampler's chains agree, or a guide's ELBO gains nothing from as many
            steps again. It is missing for a guide that has neither set `steps` nor a reference,
            since tuning then chooses the steps that predict best.
        parameters: how many numbers each fit trained.
        candidates, tuning_steps: how many settings tuning tried on each split, and their steps in
            all.
        seconds: the time spent on tuning and training over all the splits, without compilation.
        temperature, ensemble and so on: each keyword of `fit` in which the guides differ, whether
            you set it or tuning did. If the splits chose differently, it has every choice.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> guides = ["dropout", "gp"]
        >>> comparison = mcd.compare(x, y, guides, splits=2, likelihood="gaussian", **settings)
        >>> list(comparison.table.index)
        ['dropout', 'gp']
        >>> print(comparison.table.loc[comparison.best, "difference"])
        0.0
        >>> [len(rows) for rows in comparison.test_rows]
        [100, 100]
    """

    def report(self, *, refit: bool = True) -> Report:
        """Make one HTML page about the whole comparison.

        The page needs no other file. It has the verdict, the table, the plots, ArviZ's checks,
        every notice, and the settings and versions that would repeat the comparison.

        Args:
            refit: whether to fit the guides, other than samplers, once more without the highest
                fifth of the feature that is most correlated with the target. That shows how they
                behave away from the data. A comparison that was given `away` needs no refit.

        Returns:
            A report that shows itself in a notebook. Its `save(path)` writes the page to a file,
            and its `html` is the page as a string.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> guides = ["dropout", "gp"]
            >>> comparison = mcd.compare(x, y, guides, splits=2, likelihood="gaussian", **settings)
            >>> report = comparison.report()
            >>> report.save("report.html")
            >>> "<table" in report.html
            True
        """
        return Report(self, refit=refit)
