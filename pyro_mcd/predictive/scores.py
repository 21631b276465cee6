"""Scores of a prediction on rows whose targets are known."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.targets import Targets
from pyro_mcd.predictive.draws import Block
from pyro_mcd.predictive.prediction import Prediction

CALIBRATION_BINS = 10


def score_rows(
    prediction: Prediction, y: Any, targets: Targets, level: float = 0.9
) -> dict[str, Array]:
    """Each row's scores, with NaN for what is masked. They pool over splits."""
    encoded, observed, scored = prediction.masks(y)
    if targets.classes is None:
        scores = _of_numbers(prediction, y, encoded.numpy(), level)
    else:
        scores = _of_classes(prediction, encoded.where(observed, 0).long())
        scores["entropy"] = prediction.entropy
    if targets.layout is not None:
        shape = targets.like_targets(encoded).shape
        scores = {name: values.reshape(shape) for name, values in scores.items()}
    if not observed.all():
        known = observed.numpy()
        scores = {name: np.where(known.reshape(v.shape), v, np.nan) for name, v in scores.items()}
    return {"log_density": np.where(scored.numpy(), prediction.log_prob(y), np.nan)} | scores


def _of_numbers(prediction: Prediction, y: Any, observed: Array, level: float) -> dict[str, Array]:
    mean, lower, upper = (
        each.reshape(observed.shape) for each in (prediction.mean, *prediction.interval(level))
    )
    return {
        "squared_error": (mean - observed) ** 2,
        "crps": prediction.crps(y),
        "coverage": (lower <= observed) & (observed <= upper),
        "width": upper - lower,
        "pit": prediction.pit(y),
    }


def _of_classes(prediction: Prediction, codes: Tensor) -> dict[str, Array]:
    """Each yes-or-no column is scored as a problem with two classes."""

    def compute(block: Block) -> list[Tensor]:
        probs = block.mixture.classes()[0].cpu()
        own = codes[block.rows][tuple(map(slice, probs.shape[:-1]))]
        confidence, predicted = probs.max(-1)
        right = probs.gather(-1, own.unsqueeze(-1))[..., 0].double()
        brier = 1 - 2 * right + torch.linalg.vector_norm(probs, dim=-1).square()
        return [predicted == own, brier.clamp_min(0), confidence.double()]

    found = (values.numpy() for values in prediction.passes.over(compute))
    return dict(zip(("accuracy", "brier", "confidence"), found, strict=True))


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
