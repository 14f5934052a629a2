"""The builder's offline parts. `.ci/wine` builds a complete bundle and runs it."""

import os
import re
import subprocess
import sys
from urllib.parse import unquote

import pytest

from support import REPOSITORY


def run_builder(output_directory, **environment):
    """PIP_NO_INDEX makes the first download fail without a network request."""
    offline = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    offline |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, **environment}
    command = [sys.executable, REPOSITORY / "tools" / "build_windows_bundle.py", "-o", output_directory]
    result = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result
    return result.stderr.splitlines()[-1]


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def list_link_targets(page):
    return [page.parent / unquote(link) for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]


def test_the_bundle_has_the_python_version_of_the_project(builder):
    assert (REPOSITORY / ".python-version").read_text().strip() == builder.PYTHON_VERSION


def test_an_existing_output_directory_is_not_modified(tmp_path):
    write_files(tmp_path, {"bundle/notes.txt": "user data"})
    assert "already exists" in run_builder(tmp_path / "bundle")
    assert list_files(tmp_path) == {"bundle/notes.txt"}


def test_an_output_path_below_a_file_is_reported(tmp_path):
    write_files(tmp_path, {"notes.txt": "user data"})
    message = run_builder(tmp_path / "notes.txt" / "bundle")
    assert "notes.txt" in message and "Check the path" in message


def test_a_failed_download_names_the_step_and_leaves_no_files(tmp_path):
    message = run_builder(tmp_path / "bundle", TMPDIR=str(tmp_path))
    assert "Installing the build tools" in message and "network" in message
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_build_leaves_no_files(builder, tmp_path):
    with pytest.raises(KeyboardInterrupt), builder.create_directory_atomically(tmp_path / "bundle") as staging:
        write_files(staging, {"README.md": ""})
        assert not (tmp_path / "bundle").exists()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_a_directory_created_during_the_build_is_not_replaced(builder, tmp_path):
    with (
        pytest.raises(builder.BuildError, match="already exists"),
        builder.create_directory_atomically(tmp_path / "bundle") as staging,
    ):
        write_files(staging, {"README.md": ""})
        write_files(tmp_path, {"bundle/notes.txt": "user data"})
    assert list_files(tmp_path) == {"bundle/notes.txt"}


def test_the_output_directory_has_default_permissions(builder, tmp_path):
    with builder.create_directory_atomically(tmp_path / "bundle"):
        (tmp_path / "reference").mkdir()
    assert (tmp_path / "bundle").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_the_manual_is_complete_and_the_kit_is_unchanged(builder, tmp_path):
    builder.copy_manual(REPOSITORY, tmp_path)
    assert {"README.md", "CHANGELOG.md", "docs/guides/install.md"} <= list_files(tmp_path)
    targets = [target for page in tmp_path.rglob("*.md") for target in list_link_targets(page)]
    assert targets and [target for target in targets if not target.is_file()] == []
    for source in (REPOSITORY / "labview_bridge").glob("*.*"):
        assert (tmp_path / "labview_bridge" / source.name).read_bytes() == source.read_bytes()


@pytest.mark.parametrize("link", ["missing.md", "../outside.md"])
def test_a_link_that_would_break_in_the_bundle_is_an_error(builder, tmp_path, link):
    write_files(tmp_path, {"repository/README.md": f"[page]({link})", "outside.md": ""})
    with pytest.raises(builder.BuildError, match=re.escape(link)):
        builder.copy_manual(tmp_path / "repository", tmp_path / "bundle")


def test_the_license_index_links_to_each_license_file(builder, tmp_path):
    files = {
        "alpha-1.0.dist-info/METADATA": "Name: alpha\nVersion: 1.0\nLicense-Expression: MIT\n",
        "alpha-1.0.dist-info/licenses/third party.txt": "declared text",
        "alpha/vendor/COPYING": "vendored text",
        "alpha/license.py": "code",
    }
    write_files(tmp_path / "site", files | {"alpha-1.0.dist-info/RECORD": "".join(f"{name},,\n" for name in files)})
    beta_metadata = "Name: beta\nVersion: 2.0\nLicense: First line\n        second line\n"
    write_files(
        tmp_path / "site",
        {"beta-2.0.dist-info/METADATA": beta_metadata, "beta-2.0.dist-info/RECORD": "beta-2.0.dist-info/METADATA,,\n"},
    )
    builder.write_licenses(builder.list_distributions(tmp_path / "site"), tmp_path / "licenses")

    index = tmp_path / "licenses" / "README.md"
    assert "| alpha | 1.0 | PyPI | MIT |" in index.read_text()
    assert "| beta | 2.0 | PyPI | see the files |" in index.read_text()
    assert {target.read_text() for target in list_link_targets(index)} == {
        "declared text",
        "vendored text",
        beta_metadata,
    }
