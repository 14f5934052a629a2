import ast
import errno
import os
import shutil
from pathlib import Path

import pytest

import mskacnn
import toy
from mskacnn.errors import OutputError, PathError
from mskacnn.files import (
    check_writable,
    exists,
    is_directory,
    is_file,
    write_directory_atomically,
    write_file_atomically,
)
from support import ON_WINDOWS

pytestmark = pytest.mark.platform
windows_only = pytest.mark.skipif(not ON_WINDOWS, reason="other systems allow it")


def write_file(path):
    with write_file_atomically(path) as temporary:
        temporary.write_text("new")


def write_directory(path):
    with write_directory_atomically(path) as temporary:
        (temporary / "file").write_text("new")


@pytest.mark.parametrize("write", [check_writable, write_file, write_directory])
def test_the_root_of_a_drive_is_refused_as_an_output(tmp_path, write):
    with pytest.raises(OutputError, match="whole drive"):
        write(Path(tmp_path.anchor))


@windows_only
@pytest.mark.parametrize("write", [check_writable, write_file, write_directory, toy.write_toy_model])
@pytest.mark.parametrize("name", ["nul", "CON", "con.csv", "why?.csv", "06:00.csv"])
def test_a_name_that_windows_reserves_is_refused(tmp_path, write, name):
    with pytest.raises(OutputError):
        write(tmp_path / name)
    assert not list(tmp_path.iterdir())


@windows_only
def test_an_output_that_another_program_has_open_stays_intact(tmp_path):
    (directory := tmp_path / "directory").mkdir()
    (file := directory / "file").write_text("old")
    with file.open(), pytest.raises(OutputError, match="Close any program"):
        write_file(file)
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"file": "old"}


def read_contents(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def old_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    (directory / "file").write_text("old")
    return directory


@pytest.fixture
def calls(monkeypatch):
    """The log of each sync (as an inode), rename (as the new name's suffix) and deletion, in order."""
    calls, rename, replace, rmtree = [], Path.rename, Path.replace, shutil.rmtree

    def sync(descriptor):
        calls.append(os.fstat(descriptor).st_ino)

    def delete(path, **options):
        calls.extend(["delete"] * path.exists())
        rmtree(path, **options)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(Path, "rename", lambda old, new: calls.append(new.name.split(".")[-1]) or rename(old, new))
    monkeypatch.setattr(Path, "replace", lambda old, new: calls.append(new.name) or replace(old, new))
    monkeypatch.setattr(shutil, "rmtree", delete)
    return calls


def get_synced_inodes(*paths):
    return [path.stat().st_ino for path in paths if path.is_file() or not ON_WINDOWS]


def test_the_old_directory_is_deleted_only_after_the_new_one_is_synced(old_directory, calls):
    with write_directory_atomically(old_directory) as temporary:
        (temporary / "point").mkdir()
        (temporary / "point" / "file").write_text("new")
    new = get_synced_inodes(old_directory / "point" / "file", old_directory / "point", old_directory)
    assert calls == [*new, "replaced", "model", *get_synced_inodes(old_directory.parent), "delete"]


def test_a_file_is_synced_before_its_rename_and_its_directory_after(tmp_path, calls):
    write_file(tmp_path / "file")
    assert calls == [*get_synced_inodes(tmp_path / "file"), "file", *get_synced_inodes(tmp_path)]


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["rename", "sync"])
def test_the_old_directory_is_restored_if_the_commit_fails(old_directory, monkeypatch, step, failure):
    rename = Path.rename

    def fail_if(condition):
        if condition:
            raise failure

    if step == "rename":
        monkeypatch.setattr(Path, "rename", lambda old, new: fail_if(old.suffix == ".partial") or rename(old, new))
    else:
        monkeypatch.setattr("mskacnn.files.sync_directory", lambda path: fail_if(path.samefile(old_directory.parent)))
    with pytest.raises(OutputError if isinstance(failure, OSError) else KeyboardInterrupt):
        write_directory(old_directory)
    assert read_contents(old_directory.parent) == {"model/file": "old"}


@pytest.mark.parametrize("write", [write_file, write_directory])
@pytest.mark.parametrize("name", ["x" * 255, "軸" * 85], ids=["ascii", "japanese"])
def test_the_longest_name_can_be_written_and_replaced(tmp_path, write, name):
    directory = Path(rf"\\?\{tmp_path}") if ON_WINDOWS else tmp_path  # lifts the limit on the whole path
    write(directory / name)
    write(directory / name)
    assert [path.name for path in directory.iterdir()] == [name]


@pytest.mark.parametrize("predicate", [exists, is_file, is_directory])
def test_an_inaccessible_path_is_not_reported_as_absent(tmp_path, monkeypatch, predicate):
    (tmp_path / "file").touch()
    assert not any(map(predicate, [tmp_path / "absent", tmp_path / "file" / "child", "nul\0byte"]))
    deny_access(monkeypatch, tmp_path / "file")
    with pytest.raises(PathError, match=r"file: cannot be used \(Permission denied\)"):
        predicate(tmp_path / "file")


def test_an_inaccessible_plan_does_not_fall_back_to_the_model_beside_it(tmp_path, monkeypatch):
    directory = toy.write_toy_model(tmp_path / "model")
    deny_access(monkeypatch, directory / "plan.toml")
    with pytest.raises(mskacnn.MskacnnError, match=r"plan\.toml: cannot be used"):
        mskacnn.load_plan(directory)


def test_the_package_calls_no_path_predicate_that_hides_errors():
    calls = [
        f"{path}:{node.lineno}"
        for path in Path(mskacnn.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and node.attr in ("exists", "is_file", "is_dir")
        and ast.unparse(node.value) != "entry"  # the methods of os.DirEntry do raise
    ]
    assert calls == []


def deny_access(monkeypatch, denied_path):
    """Simulated, because no file mode stops root."""
    stat = os.stat

    def stat_or_deny(path, **options):
        if str(path) == str(denied_path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_or_deny)
