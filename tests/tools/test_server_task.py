"""The bundle's Task Scheduler script. `.ci/check_bundle.py` runs it under Wine."""

from pathlib import PureWindowsPath
from xml.etree import ElementTree

import pytest

from support import run_cli

BUNDLE_DIRECTORY = PureWindowsPath(r"C:\R&D tools\mskacnn")
DATA_DIRECTORY = PureWindowsPath(r"D:\Prüfstand {1}")


def test_the_task_preserves_special_characters(server_task):
    arguments = ["--model", "a&b <1>; $y", "--journal", "my journal\\"]
    task = ElementTree.fromstring(
        server_task.build_task_xml(BUNDLE_DIRECTORY, DATA_DIRECTORY, arguments).encode("utf-16")
    )
    assert [element.text for element in task.find(".//{*}Exec")] == [
        r'"C:\R&D tools\mskacnn\python\pythonw.exe"',
        r'-I "C:\R&D tools\mskacnn\python\server_task.py" run --model "a&b <1>; $y" --journal "my journal\\"',
        r"D:\Prüfstand {1}",
    ]


@pytest.mark.parametrize("text", ["%TEMP%", "$(Arg0)", "line\nbreak"])
def test_text_that_task_scheduler_would_alter_is_rejected(server_task, text):
    for arguments in (
        (BUNDLE_DIRECTORY / text, DATA_DIRECTORY, []),
        (BUNDLE_DIRECTORY, DATA_DIRECTORY / text, []),
        (BUNDLE_DIRECTORY, DATA_DIRECTORY, ["--model", text]),
    ):
        with pytest.raises(server_task.TaskError, match="would alter"):
            server_task.build_task_xml(*arguments)


@pytest.mark.parametrize(
    ("directory", "expected_message"),
    [
        (r"\\server\share\data", "network path"),
        ("D:\\", "whole drive"),
        (r"C:\R&D tools", "overlaps the bundle"),
        (r"c:\r&d tools\MSKACNN\data", "overlaps the bundle"),
    ],
)
def test_an_unsuitable_writable_directory_is_rejected(server_task, directory, expected_message):
    server_task.validate_directories(BUNDLE_DIRECTORY, [DATA_DIRECTORY])
    with pytest.raises(server_task.TaskError, match=expected_message):
        server_task.validate_directories(BUNDLE_DIRECTORY, [DATA_DIRECTORY, PureWindowsPath(directory)])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["data"], "--model"),
        (["--model", "line-3", "data"], "must be the first argument"),
        (["data", "--model", "line-3", "--log", "other.log"], "--log cannot be set"),
    ],
)
def test_invalid_arguments_are_usage_errors(server_task, tmp_path, capsys, arguments, expected_message):
    with pytest.raises(SystemExit, match="2"):
        server_task.install_task(tmp_path, arguments)
    assert expected_message in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_data_directory_is_rejected(server_task, tmp_path):
    with pytest.raises(server_task.TaskError, match="is not a directory"):
        server_task.install_task(tmp_path / "bundle", [str(tmp_path / "data"), "--model", "line-3"])


@pytest.mark.parametrize(("arguments", "status"), [(["--model", "no-such-model"], 1), (["--no-such-option"], 2)])
def test_a_failed_start_is_reported_from_the_log(server_task, tmp_path, capsys, arguments, status):
    run_cli("serve", *arguments, "--log", tmp_path / "server.log", status=status)
    with pytest.raises(server_task.TaskError, match="did not start"):
        server_task.wait_until_ready(tmp_path / "server.log", 0, timeout_s=5)
    assert arguments[-1] in capsys.readouterr().out


def test_only_a_new_ready_line_counts(server_task, tmp_path):
    log_path = tmp_path / "server.log"
    log_path.write_text("2027-01-08T13:44:54Z  Ready on http://127.0.0.1:5557\n")
    size = log_path.stat().st_size
    with pytest.raises(server_task.TaskError, match="not ready within"):
        server_task.wait_until_ready(log_path, size, timeout_s=0.1)
    server_task.wait_until_ready(log_path, size + 1, timeout_s=5)  # a smaller file is a rotated log
