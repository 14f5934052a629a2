import re
import subprocess
import sys
from collections import Counter

import pytest

import mskacnn
from support import REPOSITORY


def test_no_type_is_defined_twice():
    sources = (path.read_text("utf-8") for path in (REPOSITORY / "python").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_reference_page_has_every_top_level_name():
    page = (REPOSITORY / "docs" / "reference" / "python.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(\w+)", page.partition("\n## Results")[0], re.MULTILINE)) == set(mskacnn.__all__)
    assert all(getattr(mskacnn, name) for name in mskacnn.__all__)


@pytest.mark.train
def test_the_benchmarks_find_the_names_that_they_import():
    directory = REPOSITORY / "benchmarks"
    modules = ", ".join(path.stem for path in sorted(directory.glob("*.py")))
    subprocess.run([sys.executable, "-c", f"import {modules}"], cwd=directory, check=True)
