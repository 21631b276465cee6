"""`compare`: which guide should I use?"""

from typing import Any

from sklearn.model_selection import TimeSeriesSplit

from pyro_mcd._utils.checks import check_count, check_fraction
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.comparison.comparison import Comparison
from pyro_mcd.data.training_rows import training_rows
from pyro_mcd.evaluation.experiment import Experiment, Guides
from pyro_mcd.evaluation.splits import RangeSplit, make_splits


def compare(
    x: Any,
    y: Any,
    guides: Guides = ("dropout", "mean-field"),
    *,
    splits: Any = 5,
    away: Any = None,
    groups: Any = None,
    time_ordered: Any = False,
    sample_weight: Any = None,
    draws: int = 500,
    level: float = 0.9,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Cross-validate several guides on the same splits and seeds; rank by held-out log density.

        compare(x, y, ["dropout", "mean-field", AutoNormal])
        compare(x, y, ["dropout", "dropout+curvature"], away="age")
        compare(x, y, {"low": {"drop_rate": 0.01}, "high": {"drop_rate": 0.2}}, hidden=(50,))

    Args:
        x, y: as for `fit`.
        guides: names or functions from a model to a guide; or a mapping from each row's name to
            one of those, or to that row's own keywords of `fit`.
        splits: how many folds, which are stratified by class; or a splitter, such as `GapSplit()`,
            `RangeSplit("age", low=65)` or scikit-learn's; or pairs of training and test positions.
        away: splits that are unlike the training rows, for a second comparison that comes as
            `comparison.away`: a splitter or pairs, or a column's name for its highest fifth.
        groups: a label for each row, or the name of a column of them, which is then no input.
            Rows with one label stay on one side of every split, and of tuning's folds.
        time_ordered: as for `fit`. Each fold then tests on a block of rows that is later than all
            its training rows, and `splits=1` holds out the latest fifth.
        sample_weight: as for `fit`. The held-out scores are weighted too.
        draws: posterior draws per prediction.
        level: the probability of the intervals whose coverage and width are reported.
        seed: fixes the splits and every fit.
        n_jobs: joblib workers. Under `joblib.parallel_config("dask")`, they are a cluster's.
        progress: whether to show bars; by default, in terminals and notebooks.
        options: keywords of `fit`, which go to every row that has a use for them.
    """
    check_fraction("level", level)
    experiment = Experiment.of(guides, options)
    if isinstance(splits, TimeSeriesSplit) and groups is None and time_ordered is False:
        time_ordered = True
    with in_turn(), collected_notices() as notices:
        data = training_rows(
            experiment.dataset,
            x,
            y,
            sample_weight=sample_weight,
            groups=groups,
            time_ordered=time_ordered,
        )
    for message in notices:
        notify(message)
    made = make_splits(splits, data, check_count("seed", seed, minimum=0))
    away = RangeSplit(away) if isinstance(away, str) else away
    if isinstance(away, int):
        raise ValueError("away takes a splitter or a column's name; for a position, RangeSplit(0)")
    further = [] if away is None else make_splits(away, data, seed)
    outcomes = experiment.run(data, made + further, draws, level, seed, n_jobs, progress)
    outcomes.notices[:0] = notices
    outcomes.options.update(grouped=groups is not None, time_ordered=time_ordered is not False)
    comparison = Comparison(*outcomes.on(slice(len(made))))
    comparison.options["splits"] = _described(splits)
    if further:
        comparison.away = Comparison(*outcomes.on(slice(len(made), None)))
        comparison.options["away"] = comparison.away.options["splits"] = _described(away)
    return comparison


def _described(splits: Any) -> Any:
    return splits if isinstance(splits, int) or hasattr(splits, "split") else "given rows"
