"""Generation of a directory of simulated parts as TDMS files, with a manifest."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.errors import OutputError
from mskacnn.files import exists, is_file, write_directory_atomically
from mskacnn.progress import track_progress
from mskacnn.recordings import Recording, write_manifest, write_tdms
from mskacnn.simulation.parts import PAPER_SIZE_ERRORS_UM, Part, simulate
from mskacnn.simulation.rig import Rig

MANIFEST_FILE = "manifest.csv"
_FAULT_RANGE_DB = (0.0, 20.0)


def simulate_parts(
    directory: Path,
    rig: Rig,
    *,
    labels: Sequence[str],
    parts_per_class: int,
    duration_s: float,
    seed: int = 0,
    size_error_um: float | None = None,
    scatter_db: float = 3.0,
    ramp_s: float = 0.0,
) -> Path:
    """Write one `LABEL/LABEL-N.tdms` per bearing, marked as simulated, and return the path of their manifest.

    Without `size_error_um`, the parts cycle through the paper's. Raise `OutputError` if `directory` is in use.
    """
    if exists(directory) and (is_file(directory) or any(directory.iterdir()) or directory.resolve() == Path.cwd()):
        raise OutputError(f"{directory}: is in use. Simulated parts need a directory of their own: give -o a new one.")
    rng, part_count = np.random.default_rng(seed), len(labels) * parts_per_class
    rows: list[dict[str, Any]] = []
    with write_directory_atomically(directory) as staging, track_progress("Simulating", part_count) as advance:
        for label, index in product(labels, range(parts_per_class)):
            error_um = PAPER_SIZE_ERRORS_UM[index % 6] if size_error_um is None else size_error_um
            part = Part(label, fault_db=round(rng.uniform(*_FAULT_RANGE_DB), 1), size_error_um=error_um)
            part_seed = int(rng.integers(2**62))
            samples = simulate(rig, part, duration_s=duration_s, seed=part_seed, scatter_db=scatter_db, ramp_s=ramp_s)
            name = f"{label}-{index + 1:0{len(str(parts_per_class))}}"
            recording = Recording.from_samples(samples, rig.sample_rate_hz, unit="g", rpm=rig.rpm, simulated=True)
            write_tdms(staging / label / f"{name}.tdms", [recording])
            row = {
                "path": f"{label}/{name}.tdms",
                "label": label,
                "bearing": f"seed{seed}-{name}",
                "rpm": rig.rpm,
                "start_s": ramp_s or "",
                "stop_s": duration_s - ramp_s if ramp_s else "",
                "fault_db": part.fault_db if part.has_impacts else "",
                "size_error_um": error_um if label == "ball_mixing" else "",
                "simulated": "yes",
            }
            rows.append(row)
            advance(1)
        write_manifest(staging / MANIFEST_FILE, rows)
    return directory / MANIFEST_FILE
