"""The `pyro-mcd` command. Slow imports wait until a command runs."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyro_mcd.notices import DivergenceError, Notice

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """MC dropout as variational inference, and whether to trust it."""


@app.command()
def compare(
    out: Annotated[Path, Option(help="Folder for the table, plots and ArviZ files.")],
    data: Annotated[
        Path | None, Argument(help="A numeric CSV. Without it, scikit-learn's diabetes data.")
    ] = None,
    target: Annotated[str | None, Option(help="The column to predict.")] = None,
    guides: Annotated[str, Option(help="Names, parted by commas.")] = "dropout,mean-field",
    likelihood: Annotated[
        str | None,
        Option(help="gaussian, heteroscedastic, student-t, categorical, bernoulli or poisson."),
    ] = None,
    hidden: Annotated[str, Option(help="Layer widths, such as 64,64, or auto.")] = "50",
    ensemble: Annotated[int, Option(help="Independent fits to mix on each split.")] = 1,
    drop_rate: Annotated[float | None, Option(help="Tuned if not given.")] = None,
    lengthscale: Annotated[float | None, Option(help="Tuned if not given.")] = None,
    steps: Annotated[int | None, Option(help="Tuned if not given.")] = None,
    splits: Annotated[int, Option(help="Cross-validation folds.")] = 5,
    seed: int = 0,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    jobs: Annotated[int, Option(help="Worker processes; -1 for one per core.")] = 2,
    encoding: Annotated[str, Option(help="The CSV's text encoding.")] = "utf-8-sig",
    decimal: Annotated[str | None, Option(help="The CSV's decimal mark, if in doubt.")] = None,
) -> None:
    """Cross-validate guides on a table, and say which predicts best."""
    if (data is None) != (target is None):
        raise ValueError("DATA and --target go together: give both, or neither for the example")
    widths = _widths(hidden)
    os.environ["MPLBACKEND"] = "agg"
    from pyro_mcd.diagnostics.compare import compare as compare_guides
    from pyro_mcd.diagnostics.output import write_comparison

    x, y = _example() if data is None else _read(data, str(target), encoding, decimal, likelihood)
    out.mkdir(parents=True, exist_ok=True)  # Fail before the training, not after it.
    print(f"Predicting {y.name} from {x.shape[1]} columns; {len(x)} rows, {splits} splits.\n")
    comparison = compare_guides(
        x,
        y,
        [name.strip() for name in guides.split(",")],
        splits=splits,
        seed=seed,
        n_jobs=jobs,
        hidden=widths,
        ensemble=ensemble,
        likelihood=likelihood,
        drop_rate=drop_rate,
        lengthscale=lengthscale,
        steps=steps,
        device=device,
    )
    print(comparison, flush=True)
    print(f"\nWrote {len(write_comparison(comparison, out))} files to {out}")


def _widths(text: str) -> tuple[int, ...] | None:
    if text == "auto":
        return None
    if not all(width.strip().isdecimal() for width in text.split(",")):
        raise ValueError(f"--hidden takes widths such as 64,64, or auto, got {text!r}")
    return tuple(map(int, text.split(",")))


def _example() -> tuple[Any, Any]:
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    return x, y.rename("diabetes progression")


def _read(
    path: Path, target: str, encoding: str, decimal: str | None, likelihood: str | None
) -> tuple[Any, Any]:
    from pyro_mcd.data.table import find_column, read_table

    x = read_table(path, encoding=encoding, decimal=decimal)
    y = x.pop(find_column(x, target))
    # A file cannot tell 1 from 1.0, so whole numbers follow the rule for integer targets.
    whole = likelihood is None and ((y % 1 == 0) & (y.abs() < 2**53)).all()
    return x, y.astype(int) if whole else y


def _show_warning(message: Warning | str, category: type[Warning], *_: Any) -> None:
    print(f"{'note' if category is Notice else 'warning'}: {message}", file=sys.stderr)


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            app()
        except (ValueError, OSError, DivergenceError) as error:
            sys.exit(f"error: {error}")
