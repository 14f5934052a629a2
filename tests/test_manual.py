"""The manual's links lead somewhere, its index lists every page, and its tutorial works as it is written."""

import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from bridge_support import HTTP_ENDPOINT, spawn_server
from support import REPOSITORY, run_cli, skip_outside_ci

DOCS = REPOSITORY / "docs"
PAGES = sorted(page for pattern in ("*.md", "*/*.md", "docs/*/*.md") for page in REPOSITORY.glob(pattern))


def read_prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def find_links(page):
    """Yield the file and the anchor of each relative link and image."""
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", read_prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def find_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", read_prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())
def test_every_link_picture_and_anchor_resolves(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in find_links(page)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]
    assert broken == []


def test_every_page_that_the_code_names_exists():
    sources = [
        path for directory in ("python", "benchmarks", "examples") for path in (REPOSITORY / directory).rglob("*.py")
    ]
    page_paths = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert page_paths and [name for name in page_paths if not (REPOSITORY / name).is_file()] == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in find_links(index)} == {index}


def test_the_generated_tables_are_up_to_date():
    generator = runpy.run_path(DOCS / "tables.py")
    for text in (page.read_text("utf-8") for page in generator["PAGES"]):
        assert "<!-- generated" in text and text == generator["render_page"](text), "run python docs/tables.py"


def mask_numbers(text):
    return re.sub(r"\b[0-9a-f]{12}\b|\d[\d.]*", "0", " ".join(text.replace("\\", "/").split()))


@pytest.mark.train
def test_the_tutorial_shows_what_its_commands_print(tmp_path):
    """A block of `text` is the output of the command before it. Its numbers may differ."""
    if not shutil.which("curl"):
        skip_outside_ci("needs curl")
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (DOCS / "tutorial.md").read_text("utf-8"))
    assert {kind for kind, _ in blocks} == {"", "text"}
    url = output = ""
    with ExitStack() as stack:
        for kind, block in blocks:
            if kind == "text":
                for expected in filter(None, map(mask_numbers, re.split(r"\n|\.\.\.", block))):
                    assert expected in mask_numbers(output), output
                continue
            match shlex.split(block.replace("http://127.0.0.1:5557", url)):
                case ["mskacnn", "serve", "--model", model, *options]:
                    _, (*_, url) = stack.enter_context(
                        spawn_server(model, *options, "--bind", HTTP_ENDPOINT, cwd=tmp_path)
                    )
                case ["mskacnn", *arguments]:
                    result = run_cli(*arguments, cwd=tmp_path)
                    output = result.stdout + result.stderr
                case ["curl", *arguments]:
                    output = subprocess.check_output(["curl", "--noproxy", "*", *arguments], cwd=tmp_path, text=True)
                case _:
                    pytest.fail(f"an unknown command: {block}")
