"""Copy `labview_bridge/` for users who have the package but not the repository."""

import re
import shutil
import sys
from pathlib import Path

from mskacnn.errors import OutputError
from mskacnn.files import exists, get_bundled_directory, is_directory, is_file, write_directory_atomically

NODE_FILE = "mskacnn_node.py"


def copy_kit(directory: Path) -> None:
    """Copy the kit to the new or empty `directory`, and record this interpreter's path in its Python Node file."""
    if exists(directory) and (not is_directory(directory) or any(directory.iterdir()) or directory.samefile(".")):
        raise OutputError(f"{directory}: exists and is in use, so it is not overwritten. Name a new directory.")
    with write_directory_atomically(directory) as temporary:
        for source in filter(is_file, get_bundled_directory("labview_bridge").iterdir()):
            shutil.copyfile(source, temporary / source.name)  # without the installed files' read-only mode
        node_source = (temporary / NODE_FILE).read_text("ascii")
        node_source = re.sub(r"(?m)^PYTHON_PATH = .*$", lambda _: f"PYTHON_PATH = {sys.executable!a}", node_source)
        (temporary / NODE_FILE).write_text(node_source, "ascii")
