"""Check an installed copy without TensorFlow, outside the checkout. check_bundle.py runs the same checks under Wine.

MSKACNN_DATA names the directory of real recordings (default: ../shared/data), and `rigs` is its sibling.
"""

import csv
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

DATA_DIRECTORY = Path(os.environ.get("MSKACNN_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")
IMS_DIRECTORY = DATA_DIRECTORY.absolute().parent / "rigs" / "ims"
COMMAND_TIMEOUT_S = 600
# The first snapshot with a fault line. At 7 dB over good parts, the line is below the limit for `fail`.
IMS_FAULT_ONSET = "b1_540.tdms"


@dataclass(frozen=True)
class CommandLine:
    executable: Path
    working_directory: Path

    def run(self, *arguments: str | Path, expected_status: int = 0) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            [self.executable, *arguments],
            cwd=self.working_directory,
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_S,
            check=False,
        )
        assert result.returncode == expected_status and "Traceback" not in result.stderr, result
        return result

    def score_recordings(self, model: str | Path, *paths: str | Path) -> list[dict[str, Any]]:
        return json.loads(self.run("score", *paths, "--model", model, "--format", "json").stdout)


def check_base_install(command_line: CommandLine) -> None:
    """The shipped models score without TensorFlow, and `train` names the missing extra."""
    assert find_spec("tensorflow") is None
    rig_options = ["--bearing", "6202", "--rpm", "1500", "--sample-rate", "48128"]
    command_line.run("simulate", *rig_options, "--parts", "1", "--seed", "7", "-o", "parts")
    rows = command_line.score_recordings("6202-simulated", "parts/normal", "parts/outer_race")
    assert [row["verdict"] for row in rows] == ["pass", "fail"], rows
    (row,) = command_line.score_recordings("cwru-drive-end", "parts/normal")
    assert row["verdict"] == "retest" and row["windows"] > 0, row
    result = command_line.run("train", "parts/manifest.csv", "-o", "model.h5", expected_status=1)
    assert "[train]" in result.stderr, result
    command_line.run("kit")


def check_ims_commissioning(command_line: CommandLine, model_directory: Path) -> None:
    """Commission limits on the good recordings of bearings 2 to 4, and score every recording of bearing 1."""
    manifest_path = IMS_DIRECTORY / "manifest.csv"
    assert manifest_path.is_file(), f"{manifest_path} is missing. Set MSKACNN_DATA to a sibling of `rigs`."
    command_line.run(
        *("commission", "--faults", "none", "--geometry", "16,8.407,71.5,15.17", "--rollers"),
        *("--rpm", "2000", "--sample-rate", "20480", "-o", model_directory),
        *("--healthy", manifest_path, "--where", "label=normal", "--where", "bearing=b2,b3,b4"),
    )
    with manifest_path.open(encoding="utf-8", newline="") as manifest:
        labels = {row["path"]: row["label"] for row in csv.DictReader(manifest) if row["bearing"] == "b1"}
    rows = command_line.score_recordings(model_directory, *(IMS_DIRECTORY / name for name in labels))
    results = {Path(row["file"]).name: (row["verdict"], row["fault"]) for row in rows}
    assert results.keys() == labels.keys() and set(labels.values()) == {"normal", "outer_race"}, results

    onset_verdict, _ = results.pop(IMS_FAULT_ONSET)
    assert onset_verdict in ("retest", "fail"), onset_verdict
    for name, (verdict, fault) in results.items():
        if labels[name] == "normal":
            assert verdict == "pass", (name, verdict, fault)
        else:
            assert (verdict, fault) == ("fail", labels[name]), (name, verdict, fault)
    verdicts = [verdict for verdict, _ in results.values()]
    print(
        f"IMS bearing 1: {verdicts.count('pass')} good recordings pass, {verdicts.count('fail')} faulty ones fail, "
        f"and the fault's onset ({IMS_FAULT_ONSET}) gets {onset_verdict}"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_name:
        command_line = CommandLine(Path(sysconfig.get_path("scripts"), "mskacnn"), Path(temporary_name))
        check_base_install(command_line)
        check_ims_commissioning(command_line, Path(temporary_name, "model"))
    print(f"{sys.prefix}: commissions and scores without TensorFlow")


if __name__ == "__main__":
    main()
