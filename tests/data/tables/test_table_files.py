import bz2
import gzip
import io

import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables import table_files
from pyro_mcd.data.tables.table_inputs import TableInputs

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
        CLEAN.replace("elm", "elm\0"),
        SEMICOLONS,
        SEMICOLONS.replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"$1,234.5"').replace("-2,", "−2,"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("-2,", "2-,"),
        CLEAN.replace("-2,", "(2),"),
        CLEAN.replace("y\n", "y\n-,-,---,,-\n"),
        *(
            CLEAN.replace(",,", f",{word},")
            for word in ("NA", "n/a", "NULL", "#DIV/0!", "#N/A", "-", "?")
        ),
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


@pytest.mark.parametrize(
    ("text", "skipped"),
    [
        ("Trial 4, exported today\n\n" + CLEAN, "line 3, 'size.* skips line 1, .*'Trial 4"),
        ("Trial 4;;;;\n" + SEMICOLONS, "skips line 1"),
        ("Trial,4,of,9\nfrom,2020,to,2021\n" + CLEAN, "skips lines 1 to 2"),
    ],
)
def test_lines_above_the_header_are_named(read, text, skipped):
    with pytest.warns(mcd.Notice, match=skipped):
        check(read(text))


@pytest.mark.filterwarnings("ignore:.*(numbers the rows|That skips line 1,)")
@pytest.mark.parametrize("title", ["", "Trial\n"])
@pytest.mark.parametrize(
    ("separator", "decimal"), [(",", "."), (" ", "."), ("\t", "."), (";", ",")]
)
@pytest.mark.parametrize(
    "rows",
    [
        '"a"|"b"\n"1"|0.5|0.25\n"2"|1.5|2.5\n"3"|2|3.5\n',
        '"a"|"b"\n"Fiat 128"|NA|0.25\n"Valiant"|1.5|2.5\n"Volvo"|2|3.5\n',
        '"a"|"b"\n"1"|"oak, red"|"x"\n"2"|"elm, grey"|"z"\n"3"|"ash, old"|"z"\n',
        '"a"|"b"\n1|0.5|x\n2|1.5|z\n3|2|z\n',
        '"a"\n"1"|0.5\n"2"|1.5\n"3"|2.5\n',
    ],
)
def test_rs_write_table_is_read_as_pandas_reads_it(tmp_path, title, rows, separator, decimal):
    text = rows.replace(".", decimal).replace("|", separator)
    (tmp_path / "r.txt").write_text(title + text)
    expected = pd.read_csv(io.StringIO(text), sep=separator, decimal=decimal)
    found = mcd.read_table(tmp_path / "r.txt", separator=None if "b" in rows else separator)
    if "Fiat" in rows:
        assert found.pop("Unnamed: 0").tolist() == expected.index.tolist()
    pd.testing.assert_frame_equal(found.set_axis(expected.index), expected, check_dtype=False)


@pytest.mark.parametrize(
    "text",
    [
        "1,2.5\n3,4\n",
        "2019,Oslo\n2020,Rome\n",
        "0.00,1,a\n0.14,4,b\n0.29,7,a\n",
        "Trial 4\n\n1,2,3\n4,5,6\n7,8,9\n",
        "23 Nov 2007,Oslo\n24 Nov 2007,Rome\n",
        "a,x\nb,z\na,x\na,x\n",
        "red,yes\nblue,no\nred,no\nblue,yes\n",
        "0,1\n1,0\n1,1\n",
        "100,200,300\n120,180,333\n",
        "1990,Oslo\n1875,Rome\n1991,Oslo\n",
        "Oslo,12,250\nRome,3.5,20\n",
    ],
)
def test_a_file_with_no_header_is_refused(read, text):
    with pytest.raises(ValueError, match="has no header"):
        read(text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("0,1\n3.2,4.5\n", "add a header"),
        ("0,1,2,3\n1,0,0,1\n", "add a header"),
        ("site,412,443,490\nbay,0.1,0.2,0.4\n", "add a header"),
        ("id,10,20,50\nann,5,4,7\n", "add a header"),
        ("land,1990,2020\nPeru,3,4\n", "add a header"),
        ("400.5,401.0,401.5\n0.1,0.2,0.4\n", "add a header"),
        ("a y\nb c\n", "--separator ' '"),
    ],
)
def test_a_header_of_numbers_or_no_separator_is_noticed(tmp_path, text, said):
    (tmp_path / "t.txt").write_text(text)
    with pytest.warns(mcd.Notice, match=said):
        assert len(mcd.read_table(tmp_path / "t.txt")) == 1


def test_parquet(tmp_path):
    EXPECTED.set_index("size").to_parquet(tmp_path / "data.parquet")
    x, y = TableFile(tmp_path / "data.parquet").for_fitting("y")
    check(x.assign(y=y))


def test_unnamed_row_numbers_are_left_out(read):
    with pytest.warns(mcd.Notice, match="numbers the rows"):
        check(read(EXPECTED.set_axis([7, 0, 3]).to_csv()))


@pytest.mark.parametrize(
    "index", [pd.date_range("2020-01-01", periods=3), [1990, 1991, 1992], [0.5, 1, 2], [*"aba"]]
)
def test_any_other_unnamed_column_is_an_input(read, index):
    assert read(EXPECTED.set_axis(index).to_csv())["Unnamed: 0"].tolist() == list(index)


def test_parquet_keeps_an_unnamed_index_of_dates(tmp_path):
    EXPECTED.set_axis(EXPECTED.day.to_numpy()).to_parquet(tmp_path / "t.parquet")
    assert mcd.read_table(tmp_path / "t.parquet")["Unnamed: 0"].tolist() == EXPECTED.day.tolist()


@pytest.mark.parametrize(
    ("names", "text", "first"),
    [
        ("ab", "a,b\n1,2\n-,-\n3,4\n--,\n", [1, None, 3, None]),
        ("ab", "a,b\n---,---\n-,-\n3,4\n,\n\n", [None, 3]),
        ("a", "b,a,c\nx,2,x\n# 3,4,\n", [2, 4]),
        ("a", "a\n\n1\n\n3\n-\n\n\n", [None, 1, None, 3, None]),
        ("a", 'a\n1\n""\n', [1, None]),
    ],
)
def test_every_row_of_data_is_predicted(tmp_path, names, text, first):
    inputs = TableInputs.of(pd.DataFrame({name: [1.0, 2] for name in names}))
    (tmp_path / "t.csv").write_text(text)
    x, _ = TableFile(tmp_path / "t.csv").for_predicting(inputs)
    pd.testing.assert_series_equal(x.a.astype(float), pd.Series(first, x.index, float, "a"))


def test_a_models_own_names_are_a_header_even_if_they_look_like_data(tmp_path):
    table = pd.DataFrame({"0": [1, 2], "1": [0, 1], "2": [2, 0]})
    table.to_csv(tmp_path / "t.csv", index=False)
    x, _ = TableFile(tmp_path / "t.csv").for_predicting(TableInputs.of(table))
    assert x.to_dict("list") == table.to_dict("list")


def test_predicting_says_that_it_skips_empty_rows(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n,\n3,4\n")
    with pytest.warns(mcd.Notice, match="more lines than rows"):
        x, _ = TableFile(tmp_path / "t.csv").for_predicting(
            TableInputs.of(pd.DataFrame({"a": [1, 2]}))
        )
    assert x.a.tolist() == [1, 3]


def test_a_row_of_dashes_is_no_class(read):
    assert read("a,y\n1,p\n-,-\n2,-\n3,q\n").y.fillna("gap").tolist() == ["p", "gap", "-", "q"]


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


def test_codes_are_in_doubt_beside_decimal_commas_too(read):
    with pytest.raises(ValueError, match="'007' beside '7'"):
        read("code;y\n7;1,5\n007;2,25\n")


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
        (CLEAN.replace("y\n", "y\ncm,%,,,kg\n"), "line 2: .*'cm'.* holds units"),
        (CLEAN.replace("y\n", "y\n,,yyyy-mm-dd,,\n"), "line 2: .* holds units"),
        (CLEAN + "Collected by us, in 2021\n", "line 5: .* if it is a note"),
        (CLEAN.replace("\n7", "\nSource: us\n7"), "line 4: .* if it is a note"),
        ("a,,y\n" + "1,2,3\n" * 4, "line 2: a value has no name"),
        (CLEAN + "8\n", "line 5: it has 1 values"),
    ],
)
def test_faults_are_placed(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table_files.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit"):
        TableFile(tmp_path / "huge.csv").for_fitting("y")


@pytest.mark.parametrize(("separator", "within"), [",|", ",;", ",\t", ";,", "|,", "\t;"])
def test_a_mark_within_cells_is_not_the_separator(read, separator, within):
    rows = [("a", "tags", "y"), *((str(i), f"p{i % 3}{within}q", "0") for i in range(30))]
    table = read("\n".join(map(separator.join, rows)))
    assert table.a.tolist() == list(range(30))
    assert table.tags.iloc[0] == f"p0{within}q"


@pytest.mark.parametrize(
    "footer",
    [
        "Source: the census",
        "\nSource: the census, 2021\nhttp://example.org",
        "Notes:,,,,\nSizes are rounded,,,,",
        "* provisional,,,,",
        "Exported on Monday",
    ],
)
def test_notes_below_the_table_are_set_aside(read, footer):
    with pytest.warns(mcd.Notice, match="up to the note on line [56]"):
        check(read(CLEAN + footer))


def test_last_rows_with_gaps_are_data(read):
    table = read("town,a,y\nOslo,1,2\nNew York,,\nSan Jose,,3\nLa Paz,,\n")
    assert table.town.tolist() == ["Oslo", "New York", "San Jose", "La Paz"]


@pytest.mark.parametrize(
    "rows",
    ["Average,,,,414.8", "TOTAL:,,,,1244.5", "2.9,,,Mean,414.8", "Sum,,,,1244.5\nMax,,,,1234.5"],
)
def test_last_rows_that_sum_up_are_set_aside(read, rows):
    with pytest.warns(mcd.Notice, match="as a summary.* line 5"):
        check(read(CLEAN + rows))


def test_a_summary_is_found_among_row_labels(read):
    with pytest.warns(mcd.Notice) as caught:
        check(read(EXPECTED.to_csv() + "mean,2.9,,,,414.8"))
    assert "as a summary" in str(caught[0].message)


@pytest.mark.parametrize(
    ("labels", "roles"),
    [
        (["Average", "Good", "Average"], {}),
        (["Ann", "Bo", "Max"], {}),
        (["Shell", "BP", "Total"], {}),
    ],
)
def test_a_label_is_not_always_a_summary(read, labels, roles):
    text = EXPECTED.assign(kind=labels).to_csv(index=False)
    assert read(text, roles=roles).kind.tolist() == labels


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2)])
def test_compressed_files(tmp_path, monkeypatch, suffix, module):
    path, packed = tmp_path / f"data.csv.{suffix}", module.compress(CLEAN.encode() + b"\n" * 999)
    path.write_bytes(packed)
    x, y = TableFile(path).for_fitting("y")
    check(x.assign(y=y))
    path.write_bytes(packed[:-20])
    with pytest.raises(ValueError, match="cannot be read"):
        TableFile(path).for_fitting("y")
    path.write_bytes(packed)
    monkeypatch.setattr(table_files, "MAX_FILE_BYTES", 999)
    with pytest.raises(ValueError, match=r"bytes unpacked .* over the limit"):
        TableFile(path).for_fitting("y")


def test_formulas_are_written_as_text(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "@x", " +a", "-3", "a=b"], "mean": -1.5})
    table_files.write_table(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "'=name,mean",
        *(f"{cell},-1.5" for cell in ("'=1+1", "'@x", "' +a", "-3", "a=b")),
    ]
