"""Turn a logger's CSV file into a TDMS waveform that LabVIEW opens, and read it back."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mskacnn.recordings import load_recording, open_recordings, write_tdms

# A stand-in for the logger's file: one second at 25.6 kHz.
time_s = np.arange(25_600) / 25_600
acceleration_g = np.random.default_rng(0).normal(0, 0.1, len(time_s))
table = np.column_stack([time_s, acceleration_g, np.full(len(time_s), 21.5)])
np.savetxt("logger.csv", table, "%.7f", ";", header="Time (s);Drive end (g);Temperature", comments="")

# The rate comes from the time column and the unit from the header. The speed must be added.
with open_recordings("logger.csv") as file:
    file.require_recordings()
    print("Skipped:", file.skipped)
    recordings = [replace(recording, rpm=1500.0) for recording in file.recordings]
    write_tdms(Path("part.tdms"), recordings, properties={"serial": "A-0017"})

copy = load_recording("part.tdms")
print(f"{copy.channel}: {copy.duration_s:g} s at {copy.sample_rate_hz:g} Hz in {copy.unit}, {copy.rpm:g} rpm")
