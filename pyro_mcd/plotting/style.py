"""What all the plots share."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

SIZE = 6.0, 4.0


def add_legend(axes: Axes) -> None:
    # Given explicitly, because Matplotlib would leave out a name that starts with "_".
    artists = [a for a in (*axes.lines, *axes.collections) if "_child" not in str(a.get_label())]
    legend = axes.legend(artists, [""] * len(artists), frameon=False, fontsize="small")
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), parse_math=False)


def titled(figure: Figure, title: str) -> Figure:
    figure.suptitle(title)
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure
