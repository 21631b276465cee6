from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.dates import date2num

import pyro_mcd as mcd
from pyro_mcd.evaluation.weaknesses import without_a_range
from pyro_mcd.plotting import pictures

MARKUP = '<script>alert("x")</script> $\\nonsense{$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("classes", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_report_stands_alone_and_names_stay_text(line, fixed, tmp_path, classes):
    x, y = line(40)
    table = pd.DataFrame(x, columns=[f"{MARKUP} {i}" for i in range(3)]).assign(**{MARKUP: 1})
    y = pd.Series(np.where(y > 0, MARKUP, "_other") if classes else y, name=f"y {MARKUP}")
    guides = {MARKUP: "dropout", "exact": "map" if classes else "gp"}
    with pytest.warns(mcd.Notice, match="constant"):
        comparison = mcd.compare(
            table,
            y,
            guides,
            splits=2,
            draws=20,
            **fixed | {"likelihood": None if classes else "gaussian"},
        )
    report = comparison.report()
    report.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == (7 if classes else 12)
    assert all(source.startswith("data:image/png") for source in sources)
    assert all(picture.caption for picture in report.pictures)
    for expected in (
        y.name,
        *comparison.verdict.splitlines(),
        *comparison.notices,
        torch.__version__.partition("+")[0],
        "seed = 0",
        f"holding out the highest fifth of {MARKUP}",
    ):
        assert expected in page.text
    assert ("Distance from exact" in page.text) != classes
    ((tag, frame),) = Page(report._repr_html_()).tags
    assert (tag, frame["srcdoc"]) == ("iframe", report.html)


@pytest.mark.slow
def test_the_guides_are_drawn_on_one_scale_over_the_range_that_away_held_out(
    orchard, fixed, monkeypatch
):
    table = orchard()
    comparison = mcd.compare(table, "crop", splits=2, away="picked", draws=20, **fixed)
    monkeypatch.setattr(pictures.Picture, "of", lambda kind, figure, guide=None: figure.axes[0])
    *bands, _ = pictures.away_pictures(comparison.away)
    assert [axes.get_xlabel() for axes in bands] == ["picked", "picked"]
    assert bands[0].get_ylim() == bands[1].get_ylim()
    held_out, (shade,) = table.picked[comparison.away.test_rows[0]], bands[0].patches
    shaded = bands[0].transData.inverted().transform(shade.get_verts())[:, 0]
    assert [shaded.min(), shaded.max()] == pytest.approx(date2num([held_out.min(), held_out.max()]))


def test_without_away_the_report_holds_out_the_range_that_away_would(line, fixed):
    (x, y), options = line(50), fixed | {"splits": [(range(30), range(30, 50))], "draws": 20}
    found = without_a_range(mcd.compare(x, y, ["dropout"], **options))
    assert sorted(found.test_rows[0]) == sorted(x[:, 1].argsort()[40:])
    asked = mcd.compare(x, y, ["dropout"], **options | {"splits": mcd.RangeSplit(1)})
    assert found.table.log_density.item() == asked.table.log_density.item()


def test_every_plot_draws_in_the_users_axes_and_leaves_their_figure_alone(line):
    (x, y), options = line(40), {"hidden": (4,), "lengthscale": 1.0, "steps": 5, "draws": 4}
    comparison = mcd.compare(x, y > 0, ["dropout"], splits=[(range(30), range(30, 40))], **options)
    plots = [mcd.plot_comparison, mcd.plot_calibration, mcd.plot_abstention, mcd.plot_training]
    sources = [comparison] * 4 + comparison.posteriors["dropout"]
    figure, panels = pyplot.subplots(5, figsize=(4, 9))
    for plot, source, axes in zip([*plots, mcd.plot_tuning], sources, panels, strict=True):
        assert plot(source, ax=axes) is figure
        assert axes.has_data()
    assert pyplot.get_fignums() == [figure.number]
    assert (figure.get_figheight(), figure.get_suptitle()) == (9, "")
