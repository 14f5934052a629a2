"""Build a relocatable directory that runs mskacnn on an offline 64-bit Windows PC.

Runs on Linux or Windows, and needs only the standard library and a network. The build tools are installed in a
temporary virtual environment.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import quote

REPOSITORY = Path(__file__).resolve().parents[1]
SUPPORT_DIRECTORY = Path(__file__).resolve().with_name("windows_bundle")
PYTHON_VERSION = "3.14"
BUILD_REQUIREMENTS = ["py-rattler>=0.30,<0.31", "uv>=0.14"]  # py-rattler's API changes between minor versions
INTERRUPTED_STATUS = 130
NETWORK_REMEDY = "Check the network connection, the proxy settings and the free disk space, and try again."

# Launcher name: the arguments of python.exe. %~dp0 is the launcher's directory, with a trailing backslash.
LAUNCHERS = {
    "mskacnn.cmd": "-m mskacnn",
    "freeze-model.cmd": "-m mskacnn freeze-model",
    "install-server-task.cmd": r'"%~dp0python\server_task.py" install',
}
MANUAL_PATTERNS = ["README.md", "CHANGELOG.md", "docs/**/*.md", "examples/*.py", "labview_bridge/*"]
# Python uses the Windows certificate store, and PyPI's tzdata. Tk serves only tkinter.
EXCLUDED_CONDA_PACKAGES = {"ca-certificates", "tk", "tzdata"}
EXCLUDED_PYTHON_PATTERNS = [
    *(f"Lib/{name}" for name in ("ensurepip", "idlelib", "test", "tkinter", "turtle.py", "turtledemo", "venv")),
    *(f"DLLs/{name}" for name in ("instrumented", "_test*", "_ctypes_test.pyd", "_tkinter.pyd")),
    "**/__pycache__",
]
EXCLUDED_SITE_PATTERNS = [
    "bin",  # console scripts contain the absolute path of the build interpreter
    "Scripts",
    ".lock",
    "tensorflow/include",  # C++ headers, with paths that exceed MAX_PATH
    "tensorflow/xla_aot_runtime_src",
    "onnx/backend/test/data",
    "*/**/tests",
    "**/*.a",
    "**/*.lib",
    "**/*.pdb",
]
LICENSE_FILE_NAME = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)


class BuildError(Exception):
    """A failure whose message names the cause and the remedy."""


@dataclass(frozen=True)
class Component:
    """A conda package or a Python distribution. `license_files` are relative to `root`."""

    name: str
    version: str
    source: str
    license_name: str
    root: Path
    license_files: Sequence[Path]


def report_progress(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run_step(description: str, command: Sequence[str | Path], remedy: str = NETWORK_REMEDY) -> None:
    """Run `command` with inherited standard streams, so that its progress and errors are visible."""
    report_progress(description)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONHOME", "PYTHONPATH")}
    environment.setdefault("UV_SYSTEM_CERTS", "true")  # as pip does, for proxies with a private certificate authority
    if status := subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=False).returncode:
        raise BuildError(f"The step '{description}' exited with status {status}; its output is above. {remedy}")


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory that is renamed to `output_directory` on success, and removed otherwise."""

    def require_absent() -> None:
        try:
            output_directory.lstat()
        except FileNotFoundError:
            return
        raise BuildError(f"{output_directory} already exists, and was not changed. Give -o a new directory.")

    require_absent()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # Not mkdtemp: its owner-only permissions would survive the rename, and exclude the service account.
    staging_directory = output_directory.with_name(f".bundle-{secrets.token_hex(4)}")
    staging_directory.mkdir()
    try:
        yield staging_directory
        require_absent()
        staging_directory.rename(output_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def remove_matches(directory: Path, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        for path in sorted(directory.glob(pattern), reverse=True):  # children before their parents
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def install_build_tools(environment_directory: Path) -> Path:
    """Return the interpreter of a new virtual environment that contains BUILD_REQUIREMENTS."""
    run_step(
        "Creating a temporary environment",
        [sys.executable, "-m", "venv", environment_directory],
        "Install Python's venv module (python3-venv on Debian), and try again.",
    )
    python = environment_directory / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary", ":all:"]
    run_step("Installing the build tools", [python, "-m", "pip", "install", *options, *BUILD_REQUIREMENTS])
    return python


def assemble_python(packages_directory: Path, python_directory: Path) -> list[Component]:
    """Build `python_directory` from the extracted conda packages, and return those that contributed files."""
    python_package = packages_directory / "python"
    for name in ("DLLs", "Lib"):
        shutil.copytree(python_package / name, python_directory / name)
    for name in ("python.exe", "pythonw.exe"):
        copy_file(python_package / name, python_directory / name)
    remove_matches(python_directory, EXCLUDED_PYTHON_PATTERNS)

    components = []
    for package in sorted(packages_directory.iterdir()):
        libraries = [*package.glob("*.dll"), *package.glob("Library/bin/*.dll")]
        if package.name in EXCLUDED_CONDA_PACKAGES or not libraries:
            continue
        for library in libraries:  # Windows searches the executable's directory first, so no PATH entry is needed
            copy_file(library, python_directory / library.name)
        index = json.loads((package / "info/index.json").read_bytes())
        root = package / "info/licenses"
        license_files = [path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file()]
        components.append(
            Component(index["name"], index["version"], "conda-forge", index.get("license", ""), root, license_files)
        )

    # A ._pth file fixes sys.path in every process of this interpreter, including workers that are started without
    # -I. Python then ignores PYTHONHOME, PYTHONPATH, the user site directory and the registry. It must not contain
    # `import site`, which would add the user site directory again.
    path_file = python_directory / f"python{PYTHON_VERSION.replace('.', '')}._pth"
    path_file.write_text("DLLs\nLib\nLib\\site-packages\n", "ascii", newline="\r\n")
    return components


def install_package(tools_python: Path, host_python: Path, site_directory: Path, *, train: bool) -> None:
    """Install the repository's package and its dependencies, with markers and wheel tags evaluated for Windows."""
    command: list[str | Path] = [tools_python, "-m", "uv", "pip", "install", "--python", host_python]
    command += ["--python-platform", "x86_64-pc-windows-msvc", "--target", site_directory]
    command += ["--only-binary", ":all:", "--no-binary", "mskacnn", "--refresh-package", "mskacnn"]
    command += ["--link-mode", "copy"]  # a hard link would keep the permissions of uv's cache
    command += ["--no-installer-metadata"]  # direct_url.json would contain the path of the repository
    command += [f"mskacnn{'[train]' if train else ''} @ {REPOSITORY.as_uri()}"]
    run_step("Installing mskacnn and its dependencies for Windows", command)
    remove_matches(site_directory, EXCLUDED_SITE_PATTERNS)


def list_distributions(site_directory: Path) -> list[Component]:
    components = []
    for distribution in distributions(path=[str(site_directory)]):
        metadata, files = distribution.metadata, [Path(file) for file in distribution.files or []]
        license_files = [
            file
            for file in files
            if (file.parts[0].endswith(".dist-info") and file.parts[1] == "licenses")
            or (LICENSE_FILE_NAME.search(file.name) and file.suffix not in (".py", ".pyi", ".pyc"))
        ]
        # The legacy License field holds either a name or the whole text.
        legacy_license = metadata.get("License", "").strip()
        classifiers = [name for name in metadata.get_all("Classifier", []) if name.startswith("License ::")]
        license_name = (
            metadata.get("License-Expression")
            or ", ".join(name.rpartition(" :: ")[2] for name in classifiers)
            or ("" if "\n" in legacy_license else legacy_license)
        )
        if not license_files and legacy_license:
            license_files = [file for file in files if file.name == "METADATA"]
        source = "this project" if distribution.name == "mskacnn" else "PyPI"
        components.append(
            Component(distribution.name, distribution.version, source, license_name, site_directory, license_files)
        )
    return components


def write_licenses(components: Sequence[Component], licenses_directory: Path) -> None:
    lines = [
        "# Licences",
        "",
        "This bundle contains these components. Each row has the licence that the component declares, and all licence",
        "files that come with it.",
        "",
        "| component | version | source | licence | files |",
        "|---|---|---|---|---|",
    ]
    for component in sorted(components, key=lambda component: component.name.lower()):
        links = []
        for file in component.license_files:
            # Drop NAME.dist-info/licenses/, to stay under MAX_PATH.
            short_name = re.sub(r"^[^/]+\.dist-info/(licenses/)?", "", file.as_posix())
            relative_path = f"{component.name}-{component.version}/{short_name}"
            copy_file(component.root / file, licenses_directory / relative_path)
            links.append(f"[{short_name}]({quote(relative_path)})")
        license_name = component.license_name or ("see the files" if links else "not declared")
        cells = [component.name, component.version, component.source, license_name, ", ".join(links) or "none"]
        lines.append(f"| {' | '.join(cells)} |")
    licenses_directory.mkdir(exist_ok=True)
    (licenses_directory / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


def copy_manual(repository: Path, bundle_directory: Path) -> None:
    """Copy MANUAL_PATTERNS and every file that they link to. The layout is kept, so relative links resolve."""
    pending = [path for pattern in MANUAL_PATTERNS for path in repository.glob(pattern) if path.is_file()]
    visited = set(pending)
    while pending:
        source = pending.pop()
        copy_file(source, bundle_directory / source.relative_to(repository))
        if source.suffix != ".md":
            continue
        prose = re.sub(r"(?ms)^ *```.*?^ *```", "", source.read_text("utf-8"))
        for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose):
            target = (source.parent / link).resolve()
            if not (target.is_relative_to(repository) and target.is_file()):
                raise BuildError(f"{source} links to {link}, which is not a file in the repository. Correct the link.")
            if target not in visited:
                visited.add(target)
                pending.append(target)


def write_launchers(bundle_directory: Path) -> None:
    for name, arguments in LAUNCHERS.items():
        lines = [
            "@echo off",
            "setlocal DisableDelayedExpansion",  # keeps ! in paths and arguments
            rf'"%~dp0python\python.exe" -I {arguments} %*',
            "exit /b %ERRORLEVEL%",
        ]
        (bundle_directory / name).write_text("\n".join(lines) + "\n", "ascii", newline="\r\n")
    copy_file(SUPPORT_DIRECTORY / "server_task.py", bundle_directory / "python/server_task.py")


def compile_bytecode(host_python: Path, python_directory: Path) -> None:
    # Copying changes modification times, which would invalidate timestamp-based bytecode.
    command: list[str | Path] = [host_python, "-I", "-W", "ignore", "-m", "compileall", "-q", "-f", "-j", "0"]
    command += ["--invalidation-mode", "unchecked-hash", "-s", python_directory, python_directory / "Lib"]
    run_step("Compiling bytecode", command, "Check the free disk space and the file that it names, and try again.")


def build_bundle(output_directory: Path, *, train: bool) -> None:
    with (
        create_directory_atomically(output_directory) as bundle_directory,
        tempfile.TemporaryDirectory(prefix="mskacnn-", ignore_cleanup_errors=True) as temporary_name,
    ):
        report_progress("Copying the manual and the LabVIEW kit")
        copy_manual(REPOSITORY, bundle_directory)

        temporary_directory, python_directory = Path(temporary_name), bundle_directory / "python"
        packages_directory, host_directory = temporary_directory / "packages", temporary_directory / "host"
        tools_python = install_build_tools(temporary_directory / "tools")
        # Bytecode is specific to a minor version, so the build needs a PYTHON_VERSION that runs on this host.
        fetch_command = [tools_python, SUPPORT_DIRECTORY / "fetch_python.py"]
        run_step(
            f"Downloading Python {PYTHON_VERSION} from conda-forge",
            [*fetch_command, PYTHON_VERSION, packages_directory, host_directory],
        )
        host_python = host_directory / ("python.exe" if sys.platform == "win32" else "bin/python")

        components = assemble_python(packages_directory, python_directory)
        site_directory = python_directory / "Lib/site-packages"
        install_package(tools_python, host_python, site_directory, train=train)
        report_progress("Writing the licences and the launchers")
        write_licenses([*components, *list_distributions(site_directory)], bundle_directory / "licenses")
        write_launchers(bundle_directory)
        compile_bytecode(host_python, python_directory)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="a new directory")
    parser.add_argument("--train", action="store_true", help="add the train extra (TensorFlow)")
    options = parser.parse_args(arguments)
    output_directory = options.output.absolute()
    try:
        build_bundle(output_directory, train=options.train)
    except BuildError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"Error: {error}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. No bundle was written.", file=sys.stderr)
        return INTERRUPTED_STATUS
    size_bytes = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
    report_progress(f"Built {output_directory} ({size_bytes / 1e6:,.0f} MB). Copy it to the PC, and run mskacnn.cmd.")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the staging directory is removed
    sys.exit(main())
