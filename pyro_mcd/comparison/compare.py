"""`compare`: which guide should I use?"""

from dataclasses import replace
from typing import Any

from sklearn.model_selection import TimeSeriesSplit

from pyro_mcd._utils.checks import check_count, check_fraction
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.comparison.comparison import Comparison
from pyro_mcd.evaluation.experiment import set_up
from pyro_mcd.evaluation.reference import reusing, with_references, with_sampler
from pyro_mcd.evaluation.rows import Guides, named
from pyro_mcd.evaluation.splits import RangeSplit, make_splits


def compare(
    x: Any,
    y: Any,
    guides: Guides = ("dropout", "mean-field"),
    *,
    reference: str | Comparison | None = None,
    splits: Any = 5,
    away: Any = None,
    groups: Any = None,
    time_ordered: Any = False,
    sample_weight: Any = None,
    missing: Any = None,
    draws: int = 500,
    level: float = 0.9,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    r"""Cross-validate several guides, and say which to take.

    Every guide gets the same splits and seeds, and has one member unless you give `ensemble`.
    Whatever you leave unset is tuned inside each training split, on equal budgets, and the table
    has every setting in which the guides then differ. A guide that diverges on any split gets no
    score. If you set `steps`, a copy of a fit takes as many again, to see whether it had converged.

    A guide's difference from the best is taken on each of the K splits. Because the splits share
    training rows, its standard error has the correction of Nadeau and Bengio:

    .. math::

        \mathrm{se} = s \sqrt{\frac{1}{K} + \frac{n_\mathrm{test}}{n_\mathrm{train}}}

    Here s is the standard deviation of the K differences, and each n is a mean number of rows. A
    difference is within noise if its 95% t-interval reaches zero.

    Args:
        x, y: the rows and their targets, as for `fit`, except that `x` cannot be a `DataLoader`.
        guides: a list of guides, as `fit` takes them, or of scikit-learn estimators that have
            `predict_proba` or `predict(return_std=True)`. It may instead map names of your choice
            to those, or to dicts of keywords for `fit`. The dict `{"fit": train}` is a method of
            your own: `train(x, y, seed)` gets a split's training rows in the types that you gave,
            and returns a `Posterior`. Its row may also state its `prior` or `temperature`.
        reference: "mclmc" or "nuts", to sample the exact posterior on each split and measure every
            guide's distance from it. There is one reference for each prior and temperature among
            the rows. All guides then get one model, and train until they have converged unless you
            set `steps`. Unless you say otherwise, the model has 10 tanh units, a length-scale of 1
            and, for numbers, constant Gaussian noise. Give an earlier `Comparison` of the same
            rows, splits and model to reuse its samples.
        splits: the number of folds, which are stratified by class. It may instead be a splitter,
            such as `GapSplit`, `RangeSplit` or one from scikit-learn, or a list of pairs of
            training and test positions.
        away: further splits whose test rows are unlike their training rows. They make a second
            comparison, which comes as `comparison.away`. Give a splitter, pairs of positions, or
            the name of a column whose highest fifth is to be held out.
        groups: a label for each row, or the name of a column of labels, which is then not used as
            an input. Rows with one label stay on one side of every split, and of tuning's folds.
        time_ordered: as for `fit`. Each fold then tests on a block of rows that is later than all
            its training rows, and `splits=1` holds out the latest fifth.
        sample_weight: as for `fit`. The held-out scores are weighted too.
        missing: the numbers or words that stand for a missing value, as in `fit`.
        draws: how many posterior draws each prediction takes.
        level: the probability of the intervals whose coverage and width are reported.
        seed: the seed of the splits and of every fit.
        n_jobs: how many joblib workers to use. Under `joblib.parallel_config("dask")`, they are
            those of a cluster.
        progress: whether to show progress bars. By default they show in terminals and notebooks.
        options: further keywords of `fit`. Each goes to every guide that has a use for it.

    Returns:
        A `Comparison`, whose `table` has a row for each guide.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> guides = ["dropout", "gp"]
        >>> comparison = mcd.compare(x, y, guides, splits=2, likelihood="gaussian", **settings)
        >>> comparison.table["rmse"].round(1).to_dict()  # The noise is 0.5.
        {'dropout': 0.5, 'gp': 0.5}

        A mapping compares settings instead of guides.

        >>> rows = {"light": {"drop_rate": 0.01}, "heavy": {"drop_rate": 0.6}}
        >>> mcd.compare(x, y, rows, splits=2, likelihood="gaussian", **settings).best
        'light'
    """
    check_fraction("level", level)
    check_count("seed", seed, minimum=0)
    if isinstance(splits, TimeSeriesSplit) and groups is None and time_ordered is False:
        time_ordered = True
    away = RangeSplit(away) if isinstance(away, str) else away
    if isinstance(away, int):
        raise ValueError("away takes a splitter or a column's name; for a position, RangeSplit(0)")
    listed = named(guides)
    asked, name = (listed, None) if reference is None else with_sampler(listed, reference)
    about = {"groups": groups, "time_ordered": time_ordered, "missing": missing}
    with collected_notices() as notices:
        rows, data = set_up(asked, options, x, y, sample_weight=sample_weight, **about)
    for message in notices:
        notify(message)
    how: dict[str, Any] = {"guides": {key: row.asked for key, row in rows.items()}}
    how |= {"reference": name, "splits": _described(splits), "away": _described(away)}
    how |= {"grouped": groups is not None, "time_ordered": time_ordered is not False}
    how |= {"draws": draws, "level": level, "seed": seed, "n_jobs": n_jobs, "progress": progress}
    rows = {
        key: replace(row, is_checked=row.has_set_steps and row.method == "svi")
        for key, row in rows.items()
    }
    rows = with_references(rows, name, name in listed, data.targets.kind) if name else rows
    made = make_splits(splits, data, seed)
    further = [] if away is None else make_splits(away, data, seed)
    if isinstance(reference, Comparison):
        rows = reusing(reference, rows, data, made + further)
    comparison = Comparison.of(rows, data, how, made, further)
    comparison.notices[:0] = notices
    return comparison


def _described(splits: Any) -> Any:
    return splits if isinstance(splits, int | None) or hasattr(splits, "split") else "given rows"
