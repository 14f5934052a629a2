import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mskacnn.reports import RowStream, ScoredFile, build_rows, print_rows, print_table
from mskacnn.reports.tables import write_csv
from mskacnn.scoring import PlanMetadata


def build_error_rows(file):
    return build_rows([ScoredFile.from_error(file, f"{file}: unreadable.")], PlanMetadata(name="rig", sha256="0" * 64))


def test_columns_line_up_and_names_cannot_drive_the_terminal(capsys):
    print_table(["name", "count"], [["軸受", 5], ["\x1b[2J\n", 120]], title="Parts")
    assert capsys.readouterr().out.splitlines() == [
        "Parts",
        "name       count",
        "軸受           5",
        r"\x1b[2J\n    120",
    ]


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
def test_a_file_name_that_is_not_utf8_is_printed(capsys, output_format):
    print_rows(build_error_rows("pr\udcfcfung.tdms"), output_format)
    assert "fung.tdms" in capsys.readouterr().out


def test_json_holds_no_nan(capsys):
    print_rows([{"latency_ms": float("nan"), "name": "é"}], "json")
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail) == [{"latency_ms": None, "name": "é"}]


def test_a_stream_of_csv_has_one_header(capsys):
    stream = RowStream("csv")
    for name in "ab":
        stream.print(build_error_rows(name))
    assert [row["file"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == ["a", "b"]


@given(st.text('=+-@\t\r\n ;,"a1'), st.sampled_from(",;"))
def test_no_name_becomes_a_formula_whichever_separator_a_spreadsheet_expects(name, separator):
    write_csv(text := io.StringIO(), [{"file": name, "rms": 1.5}], ["file", "rms"])
    lines = list(csv.reader(io.StringIO(text.getvalue()), delimiter=separator))
    assert len(lines) == 2
    assert not [cell for cell in lines[1] if cell.lstrip().startswith(tuple("=+-@"))]
