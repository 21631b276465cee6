import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables import table_files

CLEAN = """\
size,Größe,day,kind,y
1.5,-2,2021-03-25,oak,1234.5
0.25,,2021-04-01,elm,4
7,1e-3,2020-12-31,oak,6
"""
EXPECTED = pd.DataFrame(
    {
        "size": [1.5, 0.25, 7],
        "Größe": [-2, None, 1e-3],
        "day": pd.to_datetime(["2021-03-25", "2021-04-01", "2020-12-31"]),
        "kind": ["oak", "elm", "oak"],
        "y": [1234.5, 4, 6],
    }
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def with_dates(*days):
    text = CLEAN
    for day, spelled in zip(EXPECTED.day, days, strict=True):
        text = text.replace(f"{day:%Y-%m-%d}", spelled)
    return text


def check(table):
    pd.testing.assert_frame_equal(table.reset_index(drop=True), EXPECTED, check_dtype=False)


@pytest.fixture
def read(tmp_path):
    def read(text, written_as="utf-8", roles=None, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text.encode(written_as))
        x, y = TableFile(path, **options).for_fitting("Y", **roles or {})
        return x.assign(y=y)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("0.25", "０．２５"),
        SEMICOLONS,
        SEMICOLONS.replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"$1,234.5"').replace("-2,", "−2,"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("y\n", "y\n-,-,---,,-\n"),
        "Trial 4, exported today\n\n" + CLEAN,
        "Trial 4;;;;\n" + SEMICOLONS,
        *(CLEAN.replace(",,", f",{word},") for word in ("NA", "n/a", "NULL", "#N/A", "-", "?")),
        *(
            with_dates(*EXPECTED.day.dt.strftime(spelling))
            for spelling in (
                "%d/%m/%Y",
                "%m/%d/%y",
                "%d.%m.%Y",
                "%d %b %Y",
                '"%B %d, %Y"',
                "%Y%m%d",
            )
        ),
    ],
)
def test_files_as_people_save_them(read, text):
    check(read(text))


def test_parquet(tmp_path):
    EXPECTED.set_index("size").to_parquet(tmp_path / "data.parquet")
    x, y = TableFile(tmp_path / "data.parquet").for_fitting("y")
    check(x.assign(y=y))


def test_unnamed_row_labels_are_left_out(read):
    with pytest.warns(mcd.Notice, match="row labels"):
        check(read(EXPECTED.to_csv()))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_settled_by_a_flag(read, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN, encoding)
    check(read(CLEAN, encoding, encoding=encoding))


def test_a_doubtful_mark_is_settled_by_a_flag(read):
    text = "a;y\n1,234;2\n3;4\n"
    with pytest.raises(ValueError, match=r"line 2: .*'1,234'.*--decimal"):
        read(text)
    assert [read(text, decimal=mark).a.iloc[0] for mark in ",."] == [1.234, 1234]


def test_a_doubtful_date_is_settled_by_a_flag(read):
    text = with_dates("01/02/2021", "03/04/2021", "05/06/2021")
    with pytest.raises(ValueError, match=r"line 2: .*'01/02/2021'.*--date-order"):
        read(text)
    assert [read(text, date_order=order).day.iloc[0].month for order in ("dmy", "mdy")] == [2, 1]


def test_a_stray_word_is_placed_unless_the_column_is_declared_labels(read):
    text = CLEAN.replace("0.25", "oops")
    with pytest.raises(ValueError, match=r"line 3: the column 'size' holds 'oops'.*--categorical"):
        read(text)
    assert read(text, roles={"categorical": ["size"]})["size"].tolist() == ["1.5", "oops", "7"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("a,y\n", "no rows"),
        (CLEAN.replace(",4\n", "\n"), "line 3: it has 4 values"),
        (CLEAN.replace(",4\n", ",4,5\n"), "line 3: it has 6 values"),
        (CLEAN.replace("elm", '"elm'), "line 3: a quotation mark"),
        (CLEAN.replace("size", "y"), "repeats"),
        (CLEAN.replace(",y\n", ",z\n"), r"lacks the columns \['Y'\]"),
        (CLEAN.replace("04-01", "02-30"), "line 3: .* not a date"),
        (with_dates("25/03/2021", "04/13/2021", "31/12/2020"), "line 3: .* not a date"),
        (CLEAN + "Total,,,,1244.5\n", "line 5: .* totals"),
    ],
)
def test_faults_are_placed(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table_files.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit"):
        table_files.read_table(tmp_path / "huge.csv")


def test_formulas_are_written_as_text(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "@x", " +a", "-3", "a=b"], "mean": -1.5})
    table_files.write_table(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "'=name,mean",
        *(f"{cell},-1.5" for cell in ("'=1+1", "'@x", "' +a", "-3", "a=b")),
    ]
