"""--csv and --xlsx: every value arrives as the model wrote it, and none can run."""

import csv
import json
import tracemalloc

import openpyxl
import pytest

from jaxmm import SettingsError
from jaxmm.batch import as_xlsx
from jaxmm.batch.as_csv import write_csv
from jaxmm.batch.as_xlsx import write_xlsx
from jaxmm.batch.inputs import Item, Question
from jaxmm.batch.results import Results, result
from jaxmm.batch.table import Table
from tests.batch.test_documents import answered


@pytest.fixture
def results(tmp_path):
    with Results(tmp_path / "out") as opened:
        yield opened


def table_of(results, *answers, schema={}):  # noqa: B006
    for number, text in enumerate(answers):
        results.add(answered(Item(f"r{number}", "1"), text))
    return Table(results, schema)


def as_csv(table, folder):
    write_csv(table, folder / "t.csv")
    assert (folder / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (folder / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def as_sheets(table, folder):
    write_xlsx(table, folder / "t.xlsx")
    return [list(sheet.rows) for sheet in openpyxl.load_workbook(folder / "t.xlsx")]


def test_columns_order_and_errors(results, tmp_path):
    schema = {
        "properties": {"name": {}, "to": {"properties": {"city": {}}}, "total": {}, "error": {}}
    }
    answers = {
        "a.pdf#page=10": '{"name": "=1+1", "total": -12.50, "to": {"city": "Zürich"}}',
        "a.pdf#page=2": '{"name": " +x", "error": false, "=new": [1.5, "é"], "total": "-3"}',
    }
    for source, text in answers.items():
        results.add(answered(Item(source, "1"), text))
    results.add(answered(Item("b.png", "1"), '{"name": "A', "length"))
    results.add(result(Item("-c.png", "1"), Question("-c.png", problem="it is empty")))
    assert results.counts == (3, 1, 1, 0)
    assert as_csv(Table(results, schema), tmp_path) == [
        ["custom_id", "name", "to.city", "total", "answer.error", "'=new", "answer", "error"],
        ["'-c.png", "", "", "", "", "", "", "'-c.png: it is empty."],
        ["a.pdf#page=2", "' +x", "", "-3", "false", '[1.5, "é"]', "", ""],
        ["a.pdf#page=10", "'=1+1", "Zürich", "-12.50", "", "", "", ""],
        ["b.png", "", "", "", "", "", '{"name": "A', "The answer was cut off."],
    ]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("Items:\n- bolts\n- nuts; -5", None),
        ("Total (net):\n- Done!\n+44 20 7946; @home", None),
        ("x\n=1", None),
        ('a;=HYPERLINK("x")', 'a;\'=HYPERLINK("x")'),
        ("a\n -cmd|x!A0", "a\n' -cmd|x!A0"),
        ("a\r@SUM (1)", "a\r'@SUM (1)"),
        ("a;='file:///x'#$a.A1", "a;'='file:///x'#$a.A1"),
        ('a;"=1&;&F(2)"', 'a;\'"=1&;&F(2)"'),
        ("\n=1", "'\n=1"),
    ],
)
def test_inside_a_cell_only_what_could_call_out_is_guarded(results, tmp_path, text, cell):
    assert as_csv(table_of(results, text, schema=None), tmp_path)[1][1] == (cell or text)


def test_numbers_and_fields_stay_as_the_model_wrote_them(results, tmp_path):
    listed = '[12.50, 1234567890123456.78, {"x": 1e400, "y": [true, null]}]'
    answer = f'{{"list": {listed}, "zero": 0.00000000, "a.b": 1, "a": {{"b": 2}}, "c.d": 3}}'
    names, row = as_csv(table_of(results, answer), tmp_path)
    assert names[1:-1] == ["list", "zero", '"a.b"', "a.b", "c.d"]
    assert row[1:-1] == [listed, "0.00000000", "1", "2", "3"]


def test_an_answer_that_cannot_be_columns_is_kept_whole(results, tmp_path):
    answers = '{"a": 1, "a": 2}', "[" * 100_000
    _, twice, deep = as_csv(table_of(results, *answers), tmp_path)
    assert (twice[1], deep[1]) == answers
    assert "field 'a' twice" in twice[2] and "too deep" in deep[2]


def test_a_workbook_keeps_each_value_and_its_type(results, tmp_path, capsys):
    texts = "00123", "4111111111111111111", "=1+1", "- a\n- b; -5", " x ", "<r><f>1</f></r>", "1/2"
    numbers = {"12.50": "0.00", "-7": "0", "0.00000000": "0.00000000", "1.5e3": "General"}
    values = [*map(json.dumps, texts), *numbers, "true", "1234567890123456.78"]
    [rows] = as_sheets(table_of(results, *(f'{{"v": {each}}}' for each in values)), tmp_path)
    assert [cell.value for cell in rows[0]] == ["custom_id", "v", "error"]
    cells = [row[1] for row in rows[1:]]
    assert [(cell.data_type, cell.value) for cell in cells] == [
        *(("s", text) for text in texts),
        *(("n", float(number)) for number in numbers),
        ("b", True),
        ("s", "1234567890123456.78"),
    ]
    assert [cell.number_format for cell in cells[7:11]] == list(numbers.values())
    assert "the v of r12 is text, since a spreadsheet would round" in capsys.readouterr().err


def test_what_is_past_a_workbooks_limits_is_named(results, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(as_xlsx, "MOST_ROWS", 2)
    monkeypatch.setattr(as_xlsx, "MOST_COLUMNS", 2)
    answers = [json.dumps({"a": text, "b": 1}) for text in ("😀" * 20_000, "\ud800", "c")]
    first, second = as_sheets(table_of(results, *answers), tmp_path)
    assert [row[1].value for row in first + second] == ["a", "😀" * 16_383, "\\ud800", "a", "c"]
    said = capsys.readouterr().err
    assert "the a of r0 is cut at the 32,767" in said
    assert "another one starts with r2" in said and "lacks those from b on" in said


def test_a_workbook_is_written_in_constant_memory(results, tmp_path):
    table = table_of(results, *(f"{n:08}" * 4000 for n in range(400)), schema=None)
    write_xlsx(table, tmp_path / "t.xlsx")  # for the imports
    tracemalloc.start()
    write_xlsx(table, tmp_path / "t.xlsx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 400 * 32_000 / 8


@pytest.mark.parametrize("write", [write_csv, write_xlsx])
def test_a_failed_write_leaves_nothing(results, tmp_path, write):
    (tmp_path / "table/in the way").mkdir(parents=True)
    with pytest.raises(SettingsError, match="Cannot write"):
        write(table_of(results, "{}"), tmp_path / "table")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "table"]
