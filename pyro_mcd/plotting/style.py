"""What all the plots share: a size that a phone can show, names as plain text, and a reading."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from pyro_mcd.data.targets import Targets

# In inches. Shrunk to a phone's width, 10-point text on so narrow a figure can still be read.
WIDTH, HEIGHT, LINE = 4.4, 3.0, 0.17
DPI = 125
LETTERS_PER_INCH = 12


def new_figure(
    panels: int = 1, height: float = HEIGHT, width: float = WIDTH
) -> tuple[Figure, list[Axes]]:
    """With panels of this height, one above another."""
    figure, axes = pyplot.subplots(
        panels, figsize=(width, panels * height), dpi=DPI, layout="constrained", squeeze=False
    )
    return figure, list(axes[:, 0])


def target_name(targets: Targets) -> str:
    return ", ".join(targets.names or ["y"])


def wrapped(text: str, letters: float) -> str:
    # Matplotlib's own wrapping would measure "$" as mathematics, whatever `parse_math` says.
    return textwrap.fill(text, int(letters), max_lines=8, placeholder=" …")


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(wrapped(x, 44), parse_math=False)
    axes.set_ylabel(wrapped(y, 32), parse_math=False)


def label_ticks(axes: Axes, names: Sequence[str]) -> None:
    """At 0, 1, 2 and so on along x."""
    crowded = len(names) * max(map(len, names)) > 30
    labels = [name if len(name) <= 16 else f"{name[:8]}…{name[-7:]}" for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90 * crowded, parse_math=False)


def add_legend(axes: Axes, entries: Mapping[str, Any], above: bool = True) -> None:
    """Above the panel it hides no data, and the figure grows to make room."""
    labels = [wrapped(label, 44) for label in entries]
    columns = 2 if above and sum(sorted(map(len, labels))[-2:]) <= 38 else 1
    # From the right, so that a wide one runs over the margin and not off the figure.
    place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    # The labels are set afterwards, because Matplotlib would leave out one that starts with "_".
    legend = axes.legend(
        list(entries.values()),
        [""] * len(labels),
        ncols=columns,
        frameon=False,
        handlelength=1.2,
        columnspacing=1,
        labelspacing=0.25,
        **(place if above else {}),
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    if above:
        _grow(figure_of(axes), "\n".join(labels[::columns]))


def explained(figure: Figure, title: str, reading: str) -> Figure:
    """With a title above, and below it how to read the plot."""
    letters = LETTERS_PER_INCH * figure.get_figwidth()
    title, reading = wrapped(title, 0.8 * letters), wrapped(reading, letters)
    figure.suptitle(title)
    figure.supxlabel(reading, x=0.02, ha="left", fontsize="medium", color="0.3")
    _grow(figure, f"{title}\n{reading}")
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def figure_of(axes: Axes) -> Figure:
    figure = axes.figure.figure  # The outermost, if the axes are in a subfigure.
    assert isinstance(figure, Figure)
    return figure


def _grow(figure: Figure, text: str) -> None:
    figure.set_figheight(figure.get_figheight() + LINE * len(text.splitlines()))
