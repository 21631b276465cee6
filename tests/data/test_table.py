import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd.data.table import find_column, read_table

CLEAN = "size,Größe,y\n1.5,-2,1234.5\n0.25,3,4\n7,1e-3,6\n"
EXPECTED = pd.DataFrame({"size": [1.5, 0.25, 7], "Größe": [-2, 3, 1e-3], "y": [1234.5, 4, 6]})


@pytest.fixture
def read(tmp_path):
    def read(text, written_as="utf-8", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text.encode(written_as))
        return read_table(path, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-2", "−2"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        "Trial 4, exported today\n\n" + CLEAN,
        "Trial 4;;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_files_as_people_save_them(read, text):
    pd.testing.assert_frame_equal(read(text), EXPECTED)


def test_unnamed_row_labels_are_left_out(read):
    with pytest.warns(mcd.Notice, match="row labels"):
        pd.testing.assert_frame_equal(read(EXPECTED.to_csv()), EXPECTED)


def test_what_is_in_doubt_is_settled_by_a_flag(read):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN, "cp1252")
    pd.testing.assert_frame_equal(read(CLEAN, "cp1252", encoding="cp1252"), EXPECTED)
    with pytest.raises(ValueError, match=r"line 2: '1,234'.*--decimal"):
        read("a;b\n1,234;2\n3;4\n")
    assert read("a;b\n1,234;2\n3;4\n", decimal=",").a[0] == 1.234


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (CLEAN.replace("0.25", "oops"), "line 3: the column 'size' holds 'oops'"),
        (CLEAN.replace(",4\n", "\n"), "line 3: the column 'y' is empty"),
        (CLEAN.replace(",4\n", ",4,5\n"), "line 3: a value has no name"),
        (CLEAN.replace("size", "y"), "repeats"),
    ],
)
def test_faults_are_placed(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_the_target_is_found_in_any_case():
    assert find_column(EXPECTED, "SIZE") == "size"
    with pytest.raises(ValueError, match="the columns are"):
        find_column(EXPECTED, "weight")
