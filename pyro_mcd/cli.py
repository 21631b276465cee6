"""The `pyro-mcd` command. Slow imports wait until a command runs."""

import io
import os
import shlex
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyro_mcd._utils.notices import DivergenceError, Notice
from pyro_mcd._utils.writing import check_writable
from pyro_mcd.guides.named import GUIDES
from pyro_mcd.likelihoods.named import LIKELIHOODS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="MC dropout as variational inference, and whether to trust it.",
    epilog="In a message, x is the table, y is its target, and drop_rate=0 is --drop-rate 0.",
)


def _columns(help: str) -> Any:
    return Option(metavar="COLUMN", help=f"{help} May be repeated.")


TUNED = "Tuned if not given."
DATA = "A CSV or TSV file, which may be compressed, an Excel workbook or a Parquet file."
Encoding = Annotated[str, Option(help="The file's text encoding, such as cp1252 or utf-16.")]
Separator = Annotated[str | None, Option(help="What parts the columns, if in doubt; or tab.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, . or , if in doubt.")]
DateOrder = Annotated[str | None, Option(help="dmy or mdy, if dates leave it in doubt.")]
Sheet = Annotated[str | None, Option(help="The workbook's sheet; by default, the first shown.")]
Missing = Annotated[
    list[str] | None,
    Option(metavar="CODE", help="A number or word that marks a missing value. May be repeated."),
]
Drop = Annotated[list[str] | None, _columns("Leave it out.")]
Categorical = Annotated[list[str] | None, _columns("Use it as labels, exactly as spelled.")]
Numeric = Annotated[list[str] | None, _columns("Use it as a quantity, whatever it looks like.")]
LikelihoodName = Annotated[str | None, Option(help=f"One of {', '.join(LIKELIHOODS)}.")]
Hidden = Annotated[str, Option(help="Layer widths, such as 64,64, or auto.")]
Activation = Annotated[str | None, Option(help="relu, silu, tanh or erf.")]
TunedNumber = Annotated[float | None, Option(help=TUNED)]
Steps = Annotated[int | None, Option(help=TUNED)]
Samples = Annotated[int | None, Option(help="Draws that each chain of a sampler keeps.")]
Chains = Annotated[int | None, Option(help="How many chains a sampler runs.")]
Thinning = Annotated[int | None, Option(help="Steps of MCLMC for each draw that it keeps.")]
TreeDepth = Annotated[int | None, Option(help="log2 of the most gradients per draw of NUTS.")]
GUIDE_NAMES = f"The guides are {', '.join(GUIDES)}; or one such as dropout+curvature; or laplace."
Groups = Annotated[
    str | None, Option(metavar="COLUMN", help="Keep rows that agree in it in one fold.")
]
TimeOrdered = Annotated[
    bool, Option("--time-ordered", help="Rows are oldest first: hold out the latest.")
]
Compile = Annotated[
    bool | None, Option(help="Whether to compile the step; by default, if it pays.")
]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]


@app.command()
def compare(
    context: typer.Context,
    out: Annotated[Path, Option(help="Folder for the report, table, plots and ArviZ files.")],
    data: Annotated[Path | None, Argument(help=f"{DATA} Without it, the diabetes data.")] = None,
    target: Annotated[str | None, Option(help="The column to predict.")] = None,
    guide: Annotated[
        str | None,
        Option("--guides", help=f"Joined by commas; dropout,mean-field by default. {GUIDE_NAMES}"),
    ] = None,
    reference: Annotated[
        str | None,
        Option(help="mclmc or nuts: give the guides one model, and measure them against it."),
    ] = None,
    splits: Annotated[int, Option(help="Cross-validation folds.")] = 5,
    groups: Groups = None,
    time_ordered: TimeOrdered = False,
    gap: Annotated[list[str] | None, _columns("Hold out its middle third, not folds.")] = None,
    away: Annotated[
        str | None, Option(metavar="COLUMN", help="Also compare on its highest or latest fifth.")
    ] = None,
    away_from: Annotated[str | None, Option(help="Or on its values from this one up.")] = None,
    away_to: Annotated[str | None, Option(help="Or on its values up to this one.")] = None,
    likelihood: LikelihoodName = None,
    hidden: Annotated[
        str | None, Option(help="Layer widths, or auto. By default 50, or 10 with a reference.")
    ] = None,
    activation: Activation = None,
    ensemble: Annotated[int, Option(help="Independent fits to mix on each split.")] = 1,
    drop_rate: TunedNumber = None,
    lengthscale: TunedNumber = None,
    steps: Steps = None,
    learning_rate: Annotated[float | None, Option(help="The optimiser's highest rate.")] = None,
    samples: Samples = None,
    tree_depth: TreeDepth = None,
    chains: Chains = None,
    thinning: Thinning = None,
    seed: int = 0,
    device: Device = "auto",
    compile: Compile = None,
    n_jobs: Annotated[int, Option("--jobs", help="Worker processes; -1 for one per core.")] = 2,
    drop: Drop = None,
    categorical: Categorical = None,
    numeric: Numeric = None,
    missing: Missing = None,
    encoding: Encoding = "utf-8-sig",
    separator: Separator = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
) -> None:
    """Cross-validate guides on a table, and say which to take."""
    if (data is None) != (target is None):
        raise ValueError("DATA and --target go together: give both, or neither for the example")
    if bool(groups) + time_ordered + bool(gap) > 1:
        raise ValueError("give at most one of --groups, --time-ordered and --gap")
    if away is None and (away_from or away_to):
        raise ValueError("--away-from and --away-to need --away, which names their column")
    if data is None and guide is None:
        guide, reference = "dropout,mean-field,dropout+curvature", reference or "mclmc"
    if data is None and not groups:
        away = away or "bmi"
    names = [name.strip() for name in (guide or "dropout,mean-field").split(",")]
    widths = _widths(hidden or ("auto" if reference else "50"))
    usual: dict[str, Any] = {"hidden": widths, "ensemble": ensemble}
    os.environ["MPLBACKEND"] = "agg"
    import pandas as pd
    from sklearn.datasets import load_diabetes

    import pyro_mcd as mcd
    from pyro_mcd.comparison.output import ResultsFolder
    from pyro_mcd.data.file_roles import TableFile
    from pyro_mcd.data.tables.missing import as_codes
    from pyro_mcd.data.tables.table_inputs import match_columns
    from pyro_mcd.settings.settings import takes

    folder = ResultsFolder(out, [data] if data else [])
    fitted = [*names, reference] if reference else names
    folder.check(fitted, has_distances=bool(reference), has_away=away is not None)
    if data is None:
        x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
        y = y.rename("diabetes progression")
    else:
        file = TableFile(data, encoding, separator, decimal, date_order, sheet, as_codes(missing))
        x, y = file.for_fitting(str(target), drop or (), categorical or (), numeric or ())
    splitter: Any = splits
    if gap:
        splitter = mcd.GapSplit([x.columns[place] for place in match_columns(x, gap)])
    further = None
    if away is not None:
        column = x.iloc[:, match_columns(x, [away])[0]]
        parse = pd.Timestamp if column.dtype.kind == "M" else float
        further = mcd.RangeSplit(column.name, *(end and parse(end) for end in (away_from, away_to)))
    comparison = mcd.compare(
        x,
        y,
        names,
        reference=reference,
        splits=splitter,
        away=further,
        missing=missing,
        n_jobs=n_jobs,
        **_shared_keywords(context.params),
        **{key: value for key, value in usual.items() if any(takes(name, key) for name in names)},
    )
    count = folder.write(comparison, shlex.join(["pyro-mcd", *sys.argv[1:]]))
    print(f"Predicted {y.name} from {x.shape[1]} columns and {len(x)} rows.\n\n{comparison}")
    print(f"\nWrote {folder.report} and {count - 1} more files")


@app.command()
def fit(
    context: typer.Context,
    data: Annotated[Path, Argument(help=DATA)],
    target: Annotated[str, Option(help="The column to predict.")],
    out: Annotated[Path, Option(help="The model file to write.")],
    guide: Annotated[
        str | None, Option(help=f"dropout+curvature by default. {GUIDE_NAMES}")
    ] = None,
    effort: Annotated[
        str | None, Option(help="high: take minutes, for the best predictions.")
    ] = None,
    groups: Groups = None,
    time_ordered: TimeOrdered = False,
    likelihood: LikelihoodName = None,
    hidden: Hidden = "auto",
    activation: Activation = None,
    ensemble: Annotated[int | None, Option(help=f"Independent fits to mix. {TUNED}")] = None,
    drop_rate: TunedNumber = None,
    lengthscale: TunedNumber = None,
    steps: Steps = None,
    learning_rate: Annotated[float | None, Option(help="The optimiser's highest rate.")] = None,
    samples: Samples = None,
    tree_depth: TreeDepth = None,
    chains: Chains = None,
    thinning: Thinning = None,
    seed: int = 0,
    device: Device = "auto",
    compile: Compile = None,
    checkpoint: Annotated[Path | None, Option(help="A file to resume from if stopped.")] = None,
    drop: Drop = None,
    categorical: Categorical = None,
    numeric: Numeric = None,
    missing: Missing = None,
    encoding: Encoding = "utf-8-sig",
    separator: Separator = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
) -> None:
    """Fit a model to a table, and save it."""
    widths = _widths(hidden)
    outputs = [out] if checkpoint is None else [out, checkpoint]
    for place, path in enumerate(outputs):
        check_writable(path, [data, *outputs[:place], *outputs[place + 1 :]])
    import pyro_mcd as mcd
    from pyro_mcd.data.file_roles import TableFile
    from pyro_mcd.data.tables.missing import as_codes

    file = TableFile(data, encoding, separator, decimal, date_order, sheet, as_codes(missing))
    posterior = mcd.fit(
        *file.for_fitting(target, drop or (), categorical or (), numeric or ()),
        guide=guide,  # type: ignore[arg-type]
        effort=effort,  # type: ignore[arg-type]
        missing=missing,
        hidden=widths,
        ensemble=ensemble,
        checkpoint=checkpoint,
        **_shared_keywords(context.params),
    )
    if posterior.interrupted:
        raise ValueError(f"the fit was interrupted, so {out} is not written")
    posterior.save(out)
    inputs = ", ".join(f"{name} ({kind})" for name, kind in posterior.columns.items())
    print(f"{posterior}\nInputs: {inputs}\nWrote {out}")


@app.command()
def predict(
    model: Annotated[Path, Argument(help="A file that fit wrote.")],
    data: Annotated[Path, Argument(help=DATA)],
    out: Annotated[Path, Option(help="The CSV to write, with a row for each row of DATA.")],
    level: Annotated[float, Option(help="The interval's probability.")] = 0.9,
    copy: Annotated[list[str] | None, _columns("Copy it to the output, as for an ID.")] = None,
    draws: Annotated[int, Option(help="Posterior draws.")] = 500,
    seed: int = 0,
    device: Device = "auto",
    missing: Missing = None,
    encoding: Encoding = "utf-8-sig",
    separator: Separator = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
) -> None:
    """Predict a table's rows with a saved model."""
    check_writable(out, [data, model])
    # Arrow's own allocator would keep the memory of the file's cells after they have been read.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow

    import pyro_mcd as mcd
    from pyro_mcd.data.file_roles import TableFile
    from pyro_mcd.data.tables.missing import as_codes
    from pyro_mcd.data.tables.table_files import write_table

    posterior = mcd.load(model, device=device)
    file = TableFile(data, encoding, separator, decimal, date_order, sheet, as_codes(missing))
    x, copied = file.for_predicting(posterior.inputs, copy or ())
    pyarrow.default_memory_pool().release_unused()
    results = posterior.predict(x, draws, seed).to_frame(level).reset_index(drop=True)
    write_table(copied.join(results, lsuffix="_input"), out)
    print(f"Wrote {len(results)} row(s) to {out}")


def _shared_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """What both `fit` and `compare` pass on to the library as it was given."""
    names = ["groups", "time_ordered", "likelihood", "activation", "drop_rate", "lengthscale"]
    names += ["steps", "learning_rate", "samples", "tree_depth", "chains", "thinning"]
    keywords = {name: flags[name] for name in (*names, "seed", "device")}
    return keywords | {"compile": "auto" if flags["compile"] is None else flags["compile"]}


def _widths(text: str) -> tuple[int, ...] | None:
    if text == "auto":
        return None
    if not all(width.strip().isdecimal() for width in text.split(",")):
        raise ValueError(f"--hidden takes widths such as 64,64, or auto, got {text!r}")
    return tuple(map(int, text.split(",")))


def _one_line(message: object) -> str:
    """The library's message, and then the flags of the keywords in it."""
    line = " ".join(str(message).splitlines())
    # Elsewhere than at the start, a plain word such as "missing" is only a word.
    words = [w for place, w in enumerate(line.split()) if not place or "=" in w or "_" in w]
    keywords = {word.partition("=")[0].strip(".,:;()") for word in words}
    commands = vars(typer.main.get_command(app))["commands"]
    options = [p for name in sys.argv[1:2] if name in commands for p in commands[name].params]
    flags = [p.opts[0] for p in options if p.name in keywords and p.opts[0] not in line]
    return f"{line} [{', '.join(flags)}]" if flags else line


def _show_warning(message: Warning | str, category: type[Warning], *_: Any) -> None:
    with suppress(OSError):  # A console that has gone is no reason to lose the work.
        print(
            f"{'note' if category is Notice else 'warning'}: {_one_line(message)}", file=sys.stderr
        )


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            app()
        except (ValueError, OSError, DivergenceError) as error:
            sys.exit(f"error: {_one_line(error)}")
