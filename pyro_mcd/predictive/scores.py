"""Scores of a prediction on rows whose targets are known."""

from typing import Any

import numpy as np

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.targets import Targets
from pyro_mcd.predictive.mixture import NoCdfError
from pyro_mcd.predictive.prediction import Prediction

CALIBRATION_BINS = 10


def score_rows(
    prediction: Prediction, y: Any, targets: Targets, level: float = 0.9
) -> dict[str, Array]:
    """Each row's scores. They pool over splits, and `summarise` reduces them."""
    rows = len(prediction)
    scores = {"log_density": prediction.log_prob(y)}
    observed = targets.encode(y).numpy()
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
        probs, observed = np.stack([1 - probs, probs], -1), observed.astype(int)
    one_hot = observed[..., None] == np.arange(probs.shape[-1])
    return scores | {
        "accuracy": probs.argmax(-1) == observed,
        "brier": ((probs - one_hot) ** 2).sum(-1),
        "confidence": probs.max(-1),
        "entropy": prediction.entropy,
    }


def summarise(scores: dict[str, Array]) -> dict[str, float]:
    if "accuracy" in scores:
        confidence, accuracy, share = reliability(scores["confidence"], scores["accuracy"])
        return {
            "accuracy": float(scores["accuracy"].mean()),
            "brier": float(scores["brier"].mean()),
            "ece": float((share * np.abs(accuracy - confidence)).sum()),
        }
    means = {name: float(scores[name].mean()) for name in ("crps", "coverage", "width")}
    return {"rmse": float(np.sqrt(scores["squared_error"].mean())), **means}


def reliability(confidence: Array, correct: Array) -> tuple[Array, Array, Array]:
    """Mean confidence, accuracy and share of the rows, in each occupied bin of confidence."""
    confidence, correct = confidence.ravel(), correct.ravel()
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    return (
        np.bincount(bins, confidence)[used] / counts[used],
        np.bincount(bins, correct)[used] / counts[used],
        counts[used] / len(bins),
    )
