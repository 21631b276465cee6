from datetime import date, time, timedelta

import openpyxl
import pandas as pd
import pytest
import xlwt
from odf import opendocument, style
from odf import table as ods

import pyro_mcd as mcd
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables import workbooks

# Every sheet begins at C2, so that neither its rows nor its columns are counted from their start.
TOP, LEFT = 1, 2


def placed(rows):
    for row, values in enumerate(rows, TOP):
        yield from ((row, column, v) for column, v in enumerate(values, LEFT) if v is not None)


def write_xlsx(path, sheets, merges):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row, column, value in placed(rows):
            sheet.cell(row + 1, column + 1, value)
    for top, left, bottom, right in merges:
        sheet.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
    book.save(path)


def write_xls(path, sheets, merges):
    book, formats = xlwt.Workbook(), {date: "yyyy-mm-dd", time: "h:mm", timedelta: "[h]:mm:ss"}
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        sheet.visibility = int(name == "hidden")
        for row, column, value in placed(rows):
            shown = xlwt.easyxf(num_format_str=formats.get(type(value), "General"))
            value = value / timedelta(1) if isinstance(value, timedelta) else value
            sheet.write(row, column, value, shown)
    sheet.merged_ranges.extend((top, bottom, left, right) for top, left, bottom, right in merges)
    book.save(path)


def ods_cell(value):
    if isinstance(value, time | timedelta):
        minutes = pd.Timedelta(str(value)) // pd.Timedelta(minutes=1)
        return ods.TableCell(valuetype="time", timevalue=f"PT{minutes // 60}H{minutes % 60}M00S")
    if isinstance(value, date):
        return ods.TableCell(valuetype="date", datevalue=value)
    if isinstance(value, str):
        return ods.TableCell(valuetype="string", stringvalue=value)
    return ods.TableCell() if value is None else ods.TableCell(valuetype="float", value=value)


def write_ods(path, sheets, merges):
    book, hidden = opendocument.OpenDocumentSpreadsheet(), style.Style(name="h", family="table")
    hidden.addElement(style.TableProperties(display="false"))
    book.automaticstyles.addElement(hidden)
    for name, rows in sheets.items():
        sheet = ods.Table(name=name, **({"stylename": hidden} if name == "hidden" else {}))
        book.spreadsheet.addElement(sheet)
        grid = [[]] * TOP + [list(map(ods_cell, values)) for values in rows]
        for cells in grid:
            sheet.addElement(row := ods.TableRow())
            for cell in [ods.TableCell(numbercolumnsrepeated=LEFT), *cells]:
                row.addElement(cell)
    for top, left, bottom, right in merges:
        grid[top][left - LEFT].setAttribute("numberrowsspanned", bottom - top + 1)
        grid[top][left - LEFT].setAttribute("numbercolumnsspanned", right - left + 1)
    book.save(str(path))


WRITERS = {"xlsx": write_xlsx, "xlsm": write_xlsx, "xls": write_xls, "ods": write_ods}


@pytest.fixture(params=WRITERS)
def workbook(request, tmp_path):
    """Writes sheets by name. `merges` are the last one's, as (top, left, bottom, right)."""

    def write(merges=(), **sheets):
        path = tmp_path / f"data.{request.param}"
        shifted = [(a + TOP, b + LEFT, c + TOP, d + LEFT) for a, b, c, d in merges]
        WRITERS[request.param](path, sheets, shifted)
        return path

    return write


def test_each_kind_of_cell_is_read(workbook):
    rows = [
        [0.125, 2020, "day", "start", "took", "ok", "dose"],
        [1.234, 3, date(2021, 3, 25), time(8, 30), timedelta(hours=26), "yes", 1.125],
        [None, -4, date(2021, 4, 1), time(0, 0), timedelta(minutes=3), "no", 2],
    ]
    with pytest.warns(mcd.Notice, match="read as times"):
        table = mcd.read_table(workbook(data=rows), categorical="dose")
    expected = {
        "0.125": [1.234, None],
        "2020": [3, -4],
        "day": pd.to_datetime(["2021-03-25", "2021-04-01"]),
        "start": [8.5 * 3600, 0],
        "took": [26 * 3600, 180],
        "ok": [True, False],
    }
    assert table.pop("dose").tolist() == ["1.125", "2"]
    lines = pd.Index([3, 4], name="line")
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected, lines), check_dtype=False)


def test_a_merged_cell_counts_wherever_it_is_seen(workbook):
    rows = [
        ["Trial 4", None, None, None],
        ["dose", "Range", None, "y"],
        [None, "low", "high", None],
        [10, 1, 2, 0.5],
        [None, 3, None, 1.5],
        [None, 4, 5, 2.5],
        [None, 6, 7, 3.5],
        ["Source: us", None, None, None],
    ]
    title_and_note = [(0, 0, 0, 3), (7, 0, 7, 3)]
    header = [(1, 0, 2, 0), (1, 1, 1, 2), (1, 3, 2, 3)]
    path = workbook([*title_and_note, *header, (3, 0, 5, 0), (4, 1, 4, 2)], data=rows)
    with pytest.warns(mcd.Notice, match="skips lines 2 to 3|up to the note on line 9"):
        table = mcd.read_table(path)
    assert table.fillna(-1).to_dict("list") == {
        "dose": [10, 10, 10, -1],
        "low": [1, 3, 4, 6],
        "high": [2, 3, 5, 7],
        "y": [0.5, 1.5, 2.5, 3.5],
    }


def test_the_first_visible_sheet_is_read_unless_another_is_named(workbook):
    faulty = [["y"], [1], ["oops"], [3]]
    path = workbook(hidden=[["y"], [1]], shown=[["y"], [2]], faulty=faulty, blank=[])
    with pytest.warns(mcd.Notice, match=r"\['shown', 'faulty', 'blank'\], the first is read"):
        assert mcd.read_table(path).y.tolist() == [2]
    assert mcd.read_table(path, sheet="hidden").y.tolist() == [1]
    for sheet, cause in {"faulty": "line 4: .*'oops'", "blank": "empty", "x": "'shown'"}.items():
        with pytest.raises(ValueError, match=cause):
            mcd.read_table(path, sheet=sheet)


@pytest.mark.filterwarnings("ignore:.*That skips")
@pytest.mark.parametrize(
    "cover", [[], [["Trial 4"]], [["Trial", None], ["by", "us"], ["in", "Oslo"]]]
)
def test_a_cover_gets_a_message_that_lists_the_sheets(workbook, cover):
    path = workbook(cover=cover, data=[["a", "y"], [1, 2]])
    for read in (lambda: mcd.read_table(path), lambda: TableFile(path).for_fitting("y")):
        with pytest.raises(ValueError, match=r"\['cover', 'data'\].*--sheet"):
            read()


@pytest.mark.parametrize("decimal", [None, ","])
def test_numbers_never_take_the_decimal_mark_of_text(workbook, decimal):
    path = workbook(data=[["a", 1.125], ["1,5", 1.234], ["2,5", 5.678], [3.125, None]])
    table = mcd.read_table(path, decimal=decimal).fillna(0)
    assert table.to_dict("list") == {"a": [1.5, 2.5, 3.125], "1.125": [1.234, 5.678, 0]}


def test_a_damaged_workbook_is_refused(workbook):
    path = workbook(data=[["y"], [1]])
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(ValueError, match="cannot be read"):
        mcd.read_table(path)


def test_a_workbook_is_not_unpacked_past_the_limit(tmp_path, monkeypatch):
    write_xlsx(path := tmp_path / "data.xlsx", {"data": [["y"], [1]]}, ())
    monkeypatch.setattr(workbooks, "MAX_FILE_BYTES", path.stat().st_size)
    with pytest.raises(ValueError, match=r"bytes unpacked .* over the limit"):
        mcd.read_table(path)
