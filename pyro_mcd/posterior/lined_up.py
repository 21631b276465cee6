"""A posterior that was fitted elsewhere, with its outputs in the order of some other targets."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.unknown import Filled
from pyro_mcd.data.targets import Targets
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.estimator import labels_with
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.passes import DrawSource
from pyro_mcd.predictive.ready_block import ReadyBlock


def lined_up(posterior: Posterior, targets: Targets, source: str) -> Posterior:
    """Or a refusal, if it predicts something else. `source` says where it came from."""
    own, fit = posterior.targets, posterior._fit
    labels: list[Any] = [[] if t.classes is None else t.classes.tolist() for t in (own, targets)]
    known, wanted = labels
    is_renamed = own.names and targets.names and own.columns > 1 and own.names != targets.names
    if (own.kind, own.columns, known) == (targets.kind, targets.columns, wanted) and not is_renamed:
        shaped = replace(own, flat=targets.flat, names=targets.names)
        is_same = (own.flat, own.names) == (shaped.flat, shaped.names)
        return posterior if is_same else Posterior(replace(fit, targets=shaped))
    if not (_is_one_label(own) and _is_one_label(targets) and set(known) <= set(wanted)):
        raise ValueError(
            f"{source} returned a posterior of {_described(own)}, but y has {_described(targets)}. "
            "Fit y as it is given, or give compare the y and the likelihood that you fit."
        )
    places = [wanted.index(label) for label in known]
    common: dict[str, Any] = {"settings": fit.settings, "convergence": fit.convergence}
    return Posterior(
        _Reordered(inputs=fit.inputs, targets=targets, members=[], own=fit, places=places, **common)
    )


def _is_one_label(targets: Targets) -> bool:
    is_one = targets.kind == "class" or (targets.kind == "binary" and targets.columns == 1)
    return is_one and targets.layout is None


def _described(targets: Targets) -> str:
    if targets.classes is not None:
        return f"the classes {targets.classes.tolist()}"
    kind = "counts" if targets.kind == "count" else "real numbers"
    return f"{kind} in {targets.columns} column(s)" + f" {targets.names}" * bool(targets.names)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Reordered(Fit):
    """Each class of the fit's `own` goes to its place. The others have no probability."""

    own: Fit
    places: list[int]

    def draws(self, count: int, seed: int, prior: bool = False) -> DrawSource:
        return _ReorderedDraws(self, self.own.draws(count, seed, prior), count)

    def parameter_count(self) -> int:
        return self.own.parameter_count()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this posterior's classes were put in a new order, so it only predicts")

    member = functions = trained_further = with_curvature = saved_form = _refuse


@dataclass(frozen=True, eq=False)
class _ReorderedDraws:
    fit: _Reordered
    own: Any
    count: int

    def blocks(self, chunks: Iterable[Any], columns: int, together: bool) -> Iterator[ReadyBlock]:
        for block in self.own.blocks(chunks, self.fit.own.targets.columns, together):
            yield ReadyBlock(block.rows, self._reordered(block.mixture), columns)

    def with_own_rows(self, rows: Filled) -> Mixture:
        return self._reordered(self.own.with_own_rows(rows))

    def _reordered(self, mixture: Mixture) -> Mixture:
        known, targets = mixture.means().cpu().double(), self.fit.targets
        known = known if self.fit.own.targets.kind == "class" else torch.cat([1 - known, known], -1)
        probs = known.new_zeros(*known.shape[:-1], max(2, targets.columns))
        probs[..., self.fit.places] = known
        return Mixture([labels_with(probs, targets)])

    def running(self, rows: int) -> AbstractContextManager[None]:
        return self.own.running(rows)

    def chain_of_each(self) -> Array | None:
        return self.own.chain_of_each()
