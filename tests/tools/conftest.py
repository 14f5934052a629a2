import runpy
from types import SimpleNamespace

import pytest

from support import REPOSITORY


@pytest.fixture(scope="session")
def builder():
    return SimpleNamespace(**runpy.run_path(str(REPOSITORY / "tools" / "build_windows_bundle.py")))


@pytest.fixture(scope="session")
def server_task():
    return SimpleNamespace(**runpy.run_path(str(REPOSITORY / "tools" / "windows_bundle" / "server_task.py")))
