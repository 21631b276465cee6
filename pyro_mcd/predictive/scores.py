"""Scores of a prediction on rows whose targets are known."""

from typing import Any

import numpy as np

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.layout import is_observed
from pyro_mcd.predictive.dense_prediction import DensePrediction
from pyro_mcd.predictive.mixture import NoCdfError
from pyro_mcd.predictive.prediction import Prediction

CALIBRATION_BINS = 10


def score_rows(
    prediction: Prediction, y: Any, targets: Targets, level: float = 0.9
) -> dict[str, Array]:
    """Each row's scores. They pool over splits, and `summarise` reduces them."""
    rows = len(prediction)
    scores = {"log_density": prediction.log_prob(y)}
    encoded = targets.encode(y)
    observed, known = encoded.numpy(), is_observed(encoded).numpy()
    if isinstance(prediction, DensePrediction):
        return scores | _dense_scores(prediction, y, observed, known, targets, level)
    if targets.classes is None:
        scores["squared_error"] = (prediction.mean.reshape(rows, -1) - observed) ** 2
        scores["crps"] = prediction.crps(y)
        try:
            lower, upper = (end.reshape(rows, -1) for end in prediction.interval(level))
        except NoCdfError as error:
            notify(f"Coverage and width are left out: {error}.")
            return scores | {name: np.full(rows, np.nan) for name in ("coverage", "width", "pit")}
        covered = (lower <= observed) & (observed <= upper)
        return scores | {"coverage": covered, "width": upper - lower, "pit": prediction.pit(y)}
    probs = prediction.mean.reshape(rows, -1)
    if targets.kind == "binary":  # Each yes-or-no column is scored as a two-class problem.
        probs, observed = np.stack([1 - probs, probs], -1), np.nan_to_num(observed).astype(int)
    one_hot = observed[..., None] == np.arange(probs.shape[-1])
    more = {
        "accuracy": probs.argmax(-1) == observed,
        "brier": ((probs - one_hot) ** 2).sum(-1),
        "confidence": probs.max(-1),
        "entropy": prediction.entropy,
    }
    return scores | (more if known.all() else _left_out(more, known))


def _dense_scores(
    prediction: DensePrediction,
    y: Any,
    observed: Array,
    known: Array,
    targets: Targets,
    level: float,
) -> dict[str, Array]:
    if targets.classes is not None:
        right = np.exp(prediction.log_prob(y, joint=False))
        scores = {
            "accuracy": prediction.labels == observed,
            "brier": 1 - 2 * right + prediction.squared_probs(),
            "confidence": prediction.confidence,
            "entropy": prediction.entropy,
        }
    else:
        lower, upper = prediction.interval(level)
        scores = {
            "squared_error": (prediction.mean - observed) ** 2,
            "crps": prediction.crps(y),
            "coverage": (lower <= observed) & (observed <= upper),
            "width": upper - lower,
            "pit": prediction.pit(y),
        }
    return _left_out(scores, known)


def _left_out(scores: dict[str, Array], known: Array) -> dict[str, Array]:
    return {name: np.where(known, v.reshape(known.shape), np.nan) for name, v in scores.items()}


def mean_of(scores: dict[str, Array], name: str) -> float:
    """By the rows' weights, if they have any, and without the elements that are ignored."""
    values, weights = _with_weights(scores[name], scores.get("weight"))
    return float(np.average(values, weights=weights)) if len(values) else np.nan


def _with_weights(values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    known = ~np.isnan(flat := values.ravel().astype(float))
    return flat[known], None if weights is None else weights.repeat(values[:1].size)[known]


def summarise(scores: dict[str, Array]) -> dict[str, float]:
    if "accuracy" in scores:
        confidence, accuracy, share = reliability(
            scores["confidence"], scores["accuracy"], scores.get("weight")
        )
        return {
            "accuracy": mean_of(scores, "accuracy"),
            "brier": mean_of(scores, "brier"),
            "ece": float((share * np.abs(accuracy - confidence)).sum()),
        }
    means = {name: mean_of(scores, name) for name in ("crps", "coverage", "width")}
    return {"rmse": float(np.sqrt(mean_of(scores, "squared_error"))), **means}


def reliability(
    confidence: Array, correct: Array, weights: Array | None = None
) -> tuple[Array, Array, Array]:
    """Mean confidence, accuracy and share of the rows, in each occupied bin of confidence."""
    correct, (confidence, weights) = (
        _with_weights(correct, None)[0],
        _with_weights(confidence, weights),
    )
    weights = np.ones(len(correct)) if weights is None else weights
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    counts = np.bincount(bins, weights)
    used = counts > 0
    return (
        np.bincount(bins, weights * confidence)[used] / counts[used],
        np.bincount(bins, weights * correct)[used] / counts[used],
        counts[used] / counts.sum(),
    )
