"""The rows of a comparison: what each is asked to be, and how it gets its posterior on a split."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro

from pyro_mcd._utils.global_state import all_seeded
from pyro_mcd._utils.names import class_name, name_of
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd.data.as_given import AsGiven
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.fitting.fitter import Fitter
from pyro_mcd.guides.named import is_estimator
from pyro_mcd.io.saved_objects import of_object
from pyro_mcd.posterior.converging import has_converged, until_converged
from pyro_mcd.posterior.lined_up import lined_up
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.settings.keywords import names_of
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import OF_CURVATURE, Guide, Settings, has_curvature, takes

# The keywords that say what the model is, and which of its posteriors a row aims at.
MODEL = (
    *("net", "model", "layers", "hidden", "activation", "gate", "bins"),
    *("likelihood", "standardise", "class_axis", "ignore_index"),
)
TARGET = "prior", "lengthscale", "temperature"
# A row that sets one of a pair takes neither from the comparison.
_ALTERNATIVES = {"prior", "lengthscale"}, {"steps", "epochs"}
# `compare` has a seed and a progress of its own, and the others are for a single fit.
_NOT_BY_ROW = {"seed", "progress", "distributed", "checkpoint", "checkpoint_seconds", "callback"}
SETTINGS, OPTIONS = names_of(Settings), names_of(Options) - _NOT_BY_ROW

Guides = Sequence[Guide] | Mapping[str, Guide | Mapping[str, Any]]
Fold = tuple[Split, int]


class Fitted(NamedTuple):
    """`converged` is None if that was not checked."""

    posterior: Posterior
    seconds: float
    converged: bool | None = None


@dataclass(frozen=True, eq=False)
class Row:
    """With the user's own `train`, which gets the rows as `given`, `fitter` only states the model.

    A guide `trains_on` until it has converged, or else `is_checked` for that. `reference` names
    the row that samples its target. A row that is `kept` has its fits from an earlier comparison.
    """

    fitter: Fitter
    train: Callable[..., Any] | None = None
    given: AsGiven | None = None
    trains_on: bool = False
    is_checked: bool = False
    reference: str | None = None
    kept: Mapping[bytes, Fitted] | None = None

    @property
    def settings(self) -> Settings:
        return self.fitter.settings

    @property
    def method(self) -> str:
        return "own" if self.train else self.settings.method

    @property
    def shares_the_model(self) -> bool:
        """The Gaussian process and an estimator are models of their own."""
        return takes(self.settings.guide, "model")

    @property
    def has_set_steps(self) -> bool:
        return bool(self.settings.steps or self.settings.epochs)

    @property
    def remedy(self) -> str:
        """For a row that has not converged."""
        own = "give more steps" if self.has_set_steps else "sample for longer"
        return "try another learning_rate" if self.trains_on else own

    @property
    def target(self) -> tuple[Any, ...]:
        """Equal for rows that were given the same prior and temperature."""
        described = of_object("prior", self.settings.prior)
        prior = described if "class" in described else self.settings.prior
        return prior, self.settings.lengthscale, self.settings.temperature or 1

    @property
    def usable(self) -> set[str]:
        """The settings that mean something to it."""
        names = {name for name in SETTINGS if self.settings.takes(name)}
        names -= set() if self.settings.curvature else set(OF_CURVATURE)
        return {*TARGET, "ensemble"} if self.train else names

    @property
    def asked(self) -> dict[str, Any]:
        given = self.settings.shown() | vars(self.fitter.options)
        return {k: v for k, v in given.items() if v is not None and k not in _NOT_BY_ROW}

    @property
    def model(self) -> dict[str, Any]:
        """Equal for rows of one model and target. Code of the user's is equal only to itself."""
        own = vars(self.settings) | vars(self.fitter.options)
        if class_name(type(own["likelihood"])).startswith("pyro_mcd."):
            own["likelihood"] = repr(own["likelihood"])
        return {key: own[key] for key in MODEL} | dict(zip(TARGET, self.target, strict=True))

    def inputs(self, data: Dataset) -> Any:
        """These rows, as its posteriors take them."""
        return self.given.take(data.positions).x if self.train and self.given else data.rows

    def fits(self, data: Dataset, folds: Sequence[Fold]) -> Iterator[Fitted | DivergenceError]:
        if self.kept or self.train:
            for split, seed in folds:
                yield self.kept[split.key] if self.kept else self._own(data.take(split.train), seed)
            return
        problems = [self.fitter.problem(data.training(split.train), seed) for split, seed in folds]
        for problem, fit in zip(problems, self.fitter.fit_each(problems), strict=False):
            if isinstance(fit, DivergenceError):
                yield fit
            elif fit.interrupted:
                raise KeyboardInterrupt  # Half-trained guides cannot be compared fairly.
            else:
                seconds, converged = 0.0, None
                if self.trains_on:
                    fit, seconds, converged = until_converged(fit, problem.data, problem.seed)
                elif self.is_checked and problem is problems[0]:  # Its settings serve them all.
                    converged = has_converged(fit, problem.data, problem.seed)
                seconds += sum(each.seconds for each in (*fit.records, fit.tuning) if each)
                yield Fitted(fit, seconds, converged)

    def _own(self, data: Dataset, seed: int) -> Fitted | DivergenceError:
        assert self.train and self.given  # noqa: PT018
        name, data = f"The function {name_of(self.train)}", data.repeated(relearns=False)
        if data.weights is not None:
            raise ValueError(f"{name} can be given only small whole numbers as sample_weight")
        clock = time.perf_counter()
        try:
            # In Pyro's global store, a split would start from parameters that saw its test rows.
            with all_seeded(seed), pyro.get_param_store().scope():
                fit = self.train(*self.given.take(data.positions), seed)
        except DivergenceError as error:
            return error
        if not isinstance(fit, Posterior):
            raise TypeError(
                f"{name} must return a Posterior, such as fit, adopt and as_posterior give, but "
                f"returned {type(fit).__name__}"
            )
        if fit.interrupted:
            raise KeyboardInterrupt
        if self.reference and (own := fit.settings.temperature) not in (None, self.target[-1]):
            raise ValueError(f"{name} fitted at temperature={own}, so its row must state that too")
        compiling = sum(each.compile_seconds for each in (*fit.records, fit.tuning) if each)
        return Fitted(lined_up(fit, data.targets, name), time.perf_counter() - clock - compiling)


def named(guides: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(guides, Mapping):
        is_one = isinstance(guides, str) or callable(guides) or is_estimator(guides)
        guides = [guides] if is_one else list(guides)
        names = [guide if isinstance(guide, str) else name_of(guide) for guide in guides]
        if len(set(names)) < len(names):
            raise ValueError(f"the guides' names {names} repeat; pass a mapping of name to guide")
        guides = dict(zip(names, guides, strict=True))
    if not guides:
        raise ValueError("guides is empty: name at least one")
    return {str(n): g if isinstance(g, Mapping) else {"guide": g} for n, g in guides.items()}


def row_of(own: Mapping[str, Any], shared: Mapping[str, Any]) -> Row:
    """From its own keywords, and those of the comparison that it has a use for."""
    own, train = {k: v for k, v in own.items() if k != "fit"}, own.get("fit")
    if unknown := sorted({*shared, *own} - SETTINGS - OPTIONS):
        raise TypeError(f"compare got unknown keywords: {unknown}")
    kept = OPTIONS | {name for name in SETTINGS if takes(own.get("guide"), name)}
    if train is not None:
        if not callable(train) or own.keys() - {*TARGET}:
            raise TypeError(f"fit takes a function train(x, y, seed), and beside it only {TARGET}")
        own, kept = own | {"guide": train}, {*MODEL, *TARGET}
    kept -= {name for pair in _ALTERNATIVES if any(map(own.get, pair)) for name in pair}
    options = {name: value for name, value in shared.items() if name in kept} | own
    if not has_curvature(options):
        options = {k: v for k, v in options.items() if k in own or not k.startswith("curvature_")}
    if options.get("effort"):  # It is asked to spend more than the others.
        return Row(Fitter.of(options), train)
    if "ensemble" in kept:  # A search would mix four fits of some guides, and not of others.
        options["ensemble"] = 1 if options.get("ensemble") is None else options["ensemble"]
    return Row(Fitter.of({"equal_budget": True} | options), train)


def target_names(rows: Mapping[str, Row]) -> dict[str, str]:
    """What tells each row's target from the others. It is empty if they all have one."""
    rows = {name: row for name, row in rows.items() if row.shares_the_model}
    by_key = zip(TARGET, zip(*(row.target for row in rows.values()), strict=True), strict=False)
    keys = [key for key, values in by_key if any(value != values[0] for value in values)]
    shown = {n: row.settings.shown() | {"temperature": row.target[-1]} for n, row in rows.items()}
    return {
        name: ", ".join(f"{key}={own[key]}" for key in keys if own[key]) or "the default prior"
        for name, own in shown.items()
        if keys
    }
