"""What all the plots share: a size that a phone can show, names as plain text, and a reading."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from pyro_mcd.data.targets import Targets

# In inches. Shrunk to a phone's width, 10-point text on so narrow a figure can still be read.
WIDTH, HEIGHT, LINE = 4.4, 3.0, 0.17
DPI = 125
LETTERS_PER_INCH = 12
_LEGEND = {"frameon": False, "handlelength": 1.2, "columnspacing": 1, "labelspacing": 0.25}

# One Axes, or one for each panel.
Ax = Axes | Sequence[Axes] | None


def given_axes(ax: Ax, panels: int) -> list[Axes] | None:
    given = None if ax is None else list(np.ravel(np.array(ax, dtype=object)))
    if given is not None and len(given) != panels:
        raise ValueError(f"this plot has {panels} panel(s), so ax needs as many Axes")
    return given


def new_axes(ax: Ax, panels: int = 1, height: float = HEIGHT, width: float = WIDTH) -> list[Axes]:
    """The user's, or new panels of this height, one above another."""
    size: dict[str, Any] = {"figsize": (width, panels * height), "dpi": DPI, "squeeze": False}
    return given_axes(ax, panels) or [
        *pyplot.subplots(panels, layout="constrained", **size)[1].flat
    ]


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


def finished(axes: Axes, ax: Ax, entries: Mapping[str, Any], title: str, reading: str) -> Figure:
    """With a legend of the `entries`, a title, and below it how to read the plot.

    The user's own figure, if they gave `ax`, gets only the legend.
    """
    figure, labels = figure_of(axes), [wrapped(label, 44) for label in entries]
    columns = 2 if ax is None and sum(sorted(map(len, labels))[-2:]) <= 38 else 1
    # Above the panel it hides no data. From the right, a wide one runs over the margin.
    above: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    style: dict[str, Any] = _LEGEND | (above if ax is None else {})
    if entries:
        # The labels are set afterwards, since Matplotlib would leave out one that starts with "_".
        legend = axes.legend([*entries.values()], [""] * len(labels), ncols=columns, **style)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
    if ax is None:
        letters = LETTERS_PER_INCH * figure.get_figwidth()
        title, reading = wrapped(title, 0.8 * letters), wrapped(reading, letters)
        figure.suptitle(title)
        figure.supxlabel(reading, x=0.02, ha="left", fontsize="medium", color="0.3")
        lines = "\n".join([title, reading, *labels[::columns]]).splitlines()
        figure.set_figheight(figure.get_figheight() + LINE * len(lines))
        for text in figure.findobj(Text):
            text.set_parse_math(False)
    return figure


def figure_of(axes: Axes) -> Figure:
    return cast(Figure, axes.figure.figure)  # The outermost, if the axes are in a subfigure.
