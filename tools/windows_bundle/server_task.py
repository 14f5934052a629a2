"""Run `mskacnn serve` as a Task Scheduler task. The bundle has this file beside python.exe.

`server_task.py install ...` registers and starts the task; install-server-task.cmd calls it.
`server_task.py run ...` is the task's action.
"""

import argparse
import ctypes
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path, PurePath
from xml.sax.saxutils import escape

TASK_NAME = "mskacnn"
LOCAL_SERVICE_SID = "S-1-5-19"  # the account's name depends on the language of Windows
LOG_NAME = "server.log"
START_TIMEOUT_S = 300  # the first start compiles the engine
POLL_INTERVAL_S = 0.25

# docs/guides/windows.md gives the reason for each setting.
TASK_TEMPLATE = """\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo>
    <Description>Runs the mskacnn server.</Description>
  </RegistrationInfo>
  <Triggers>
    <BootTrigger>
      <Enabled>true</Enabled>
    </BootTrigger>
    <TimeTrigger>
      <Repetition>
        <Interval>PT1M</Interval>
      </Repetition>
      <StartBoundary>2020-01-01T00:00:00</StartBoundary>
      <Enabled>true</Enabled>
    </TimeTrigger>
  </Triggers>
  <Principals>
    <Principal id="Service">
      <UserId>{account}</UserId>
      <RunLevel>LeastPrivilege</RunLevel>
    </Principal>
  </Principals>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <Enabled>true</Enabled>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>4</Priority>
    <RestartOnFailure>
      <Interval>PT1M</Interval>
      <Count>3</Count>
    </RestartOnFailure>
  </Settings>
  <Actions Context="Service">
    <Exec>
      <Command>{command}</Command>
      <Arguments>{arguments}</Arguments>
      <WorkingDirectory>{working_directory}</WorkingDirectory>
    </Exec>
  </Actions>
</Task>
"""


class TaskError(Exception):
    """A failure whose message names the cause and the remedy."""


def build_task_xml(bundle_directory: PurePath, data_directory: PurePath, serve_arguments: Sequence[str]) -> str:
    for text in (str(bundle_directory), str(data_directory), *serve_arguments):
        # Task Scheduler expands %NAME% and $(Arg0), and has no escape for them. XML excludes control characters.
        if match := re.search(r"%|\$\(|[\x00-\x1f]", text):
            raise TaskError(f"{text!r} contains {match[0]!r}, which Task Scheduler would alter. Use another name.")
    python_directory = bundle_directory / "python"
    arguments = ["-I", str(python_directory / "server_task.py"), "run", *serve_arguments]
    return TASK_TEMPLATE.format(
        account=LOCAL_SERVICE_SID,
        command=escape(f'"{python_directory / "pythonw.exe"}"'),
        arguments=escape(subprocess.list2cmdline(arguments)),
        working_directory=escape(str(data_directory)),
    )


def validate_directories(bundle_directory: PurePath, writable_directories: Sequence[PurePath]) -> None:
    """All paths must be resolved, which turns a mapped network drive into a UNC path."""
    for directory in (bundle_directory, *writable_directories):
        if directory.drive.startswith("\\\\"):
            raise TaskError(f"{directory} is a network path, which LOCAL SERVICE cannot access. Use a local disk.")
    for directory in writable_directories:
        if directory == directory.parent:
            raise TaskError(f"{directory} is a whole drive, which LOCAL SERVICE must not modify. Use a subdirectory.")
        if directory.is_relative_to(bundle_directory) or bundle_directory.is_relative_to(directory):
            raise TaskError(
                f"{directory} overlaps the bundle {bundle_directory}, which stays read-only and is replaced by an "
                "upgrade. Use a separate directory."
            )


def run_system_tool(name: str, *arguments: str | Path, check: bool = True) -> None:
    executable = Path(os.environ["SYSTEMROOT"], "System32", f"{name}.exe")
    # Not a pipe: a background process that inherited it would delay the end of file indefinitely.
    with tempfile.TemporaryFile("w+", encoding="oem", errors="replace") as output:
        status = subprocess.call([executable, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if check and status:
            output.seek(0)
            raise TaskError(
                f"`{subprocess.list2cmdline([name, *arguments])}` exited with status {status}: "
                f"{output.read().strip()}\nCorrect that, and run this command again as an administrator."
            )


def get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def wait_until_ready(log_path: Path, offset: int, timeout_s: float = START_TIMEOUT_S) -> None:
    """Print the log's lines from the byte `offset` on, until one reports that the server is ready or has failed."""
    remedy = f"See {log_path}, correct the cause, and run this command again. Until then the task retries every minute."
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        if (size := get_file_size(log_path)) < offset:  # the log was rotated
            offset = 0
        if size > offset:
            with log_path.open("rb") as log_file:
                log_file.seek(offset)
                lines = [line for line in log_file if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            for line in lines:
                message = line.decode("utf-8", "replace").rstrip().partition("  ")[2]
                print(message, flush=True)
                if message.startswith("Ready on "):
                    return
                if message.startswith(("Error", "The server failed")):
                    raise TaskError(f"The server did not start. {remedy}")
        time.sleep(POLL_INTERVAL_S)
    raise TaskError(f"The server was not ready within {timeout_s:g} s. {remedy}")


def is_administrator() -> bool:
    return sys.platform == "win32" and bool(ctypes.windll.shell32.IsUserAnAdmin())


def install_task(bundle_directory: Path, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="install-server-task",
        usage="%(prog)s DATA_DIRECTORY --model MODEL [OPTIONS OF mskacnn serve]",
        description="Start the server now and at every boot, as LOCAL SERVICE. Run this as an administrator.",
        epilog=f"Relative paths in the options start in DATA_DIRECTORY. An existing task '{TASK_NAME}' is replaced.",
        allow_abbrev=False,
    )
    parser.add_argument("data_directory", metavar="DATA_DIRECTORY", type=Path, help=f"gets {LOG_NAME} and the cache")
    parser.add_argument("--model", action="append", required=True, help="as for mskacnn serve")
    parser.add_argument("--journal", metavar="DIR", help="as for mskacnn serve")
    parser.add_argument("--log", help=argparse.SUPPRESS)
    options, _ = parser.parse_known_args(arguments)
    if arguments[0].startswith("-"):
        parser.error("DATA_DIRECTORY must be the first argument")
    if options.log is not None:
        parser.error(f"--log cannot be set: the task writes {LOG_NAME} in DATA_DIRECTORY")

    data_directory = options.data_directory.resolve()
    if not data_directory.is_dir():
        raise TaskError(f"{data_directory} is not a directory. Create it, and copy the model into it.")
    writable_directories = [data_directory]
    if options.journal is not None:
        writable_directories.append((data_directory / options.journal).resolve())
    validate_directories(bundle_directory, writable_directories)
    task_xml = build_task_xml(bundle_directory, data_directory, arguments[1:])
    if not is_administrator():
        raise TaskError("Registering a task needs elevation. Open the console with 'Run as administrator'.")

    print("Granting access to LOCAL SERVICE.", flush=True)
    run_system_tool("icacls", bundle_directory, "/grant", f"*{LOCAL_SERVICE_SID}:(OI)(CI)RX")
    for directory in writable_directories:
        directory.mkdir(parents=True, exist_ok=True)
        run_system_tool("icacls", directory, "/grant", f"*{LOCAL_SERVICE_SID}:(OI)(CI)M")

    run_system_tool("schtasks", "/End", "/TN", TASK_NAME, check=False)  # fails if there is no earlier task
    log_path = data_directory / LOG_NAME
    log_offset = get_file_size(log_path)
    with tempfile.TemporaryDirectory() as temporary_name:
        xml_path = Path(temporary_name, "task.xml")
        xml_path.write_text(task_xml, "utf-16")
        run_system_tool("schtasks", "/Create", "/TN", TASK_NAME, "/XML", xml_path, "/F")
    print(f"Registered the task '{TASK_NAME}'. Waiting for the server.", flush=True)
    run_system_tool("schtasks", "/Run", "/TN", TASK_NAME)
    wait_until_ready(log_path, log_offset)


def run_server(serve_arguments: Sequence[str]) -> None:
    """A task cannot set environment variables, and may run without the account's profile directory."""
    cache_directory = Path.cwd() / "cache"
    os.environ["MSKACNN_CACHE_DIR"] = str(cache_directory)
    os.environ["MPLCONFIGDIR"] = str(cache_directory / "matplotlib")
    sys.argv[1:] = ["serve", "--log", LOG_NAME, *serve_arguments]
    runpy.run_module("mskacnn", run_name="__main__", alter_sys=True)


def main() -> None:
    match sys.argv[1:]:
        case ["run", *arguments]:
            run_server(arguments)
        case ["install", *arguments]:
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
            try:
                install_task(Path(__file__).resolve().parents[1], arguments)
            except TaskError as error:
                sys.exit(f"Error: {error}")
            except OSError as error:
                sys.exit(f"Error: {error}. Check the path and its permissions.")
            except KeyboardInterrupt:
                sys.exit(130)
        case _:
            sys.exit("Error: the first argument must be 'install' or 'run'. Use install-server-task.cmd.")


if __name__ == "__main__":
    main()
