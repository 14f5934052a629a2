"""Score a directory of TDMS files, write a report, and list the parts that did not pass. The signals are simulated."""

from pathlib import Path

import numpy as np

from mskacnn.recordings import Recording, write_tdms
from mskacnn.workflows.batch import ScoreOptions, score_files

RATE_HZ = 12_000
directory = Path("parts")

# Noise with impacts at the rate of an outer race and of an inner race fault, and a dead sensor.
time_s = np.arange(5 * RATE_HZ) / RATE_HZ
noise = np.random.default_rng(0).normal(0, 0.1, len(time_s))
signals = {"SN-0003": np.zeros(len(time_s))}
for serial, impacts_hz in {"SN-0001": 107.4, "SN-0002": 162.2}.items():
    since_impact_s = time_s % (1 / impacts_hz)
    signals[serial] = noise + 3 * np.exp(-800 * since_impact_s) * np.sin(2 * np.pi * 3400 * since_impact_s)
for serial, samples in signals.items():
    write_tdms(directory / f"{serial}.tdms", [Recording.from_samples(samples, RATE_HZ, unit="g")])

rows = score_files(directory, "cwru-drive-end", ScoreOptions(rpm=1797), output="report.html")

for row in rows:
    if row["part_verdict"] != "pass":
        print(f"{row['file']}, {row['channel']}: {row['verdict']}. {row['reason']}")
print("The waveforms and envelope spectra are in report.html.")
