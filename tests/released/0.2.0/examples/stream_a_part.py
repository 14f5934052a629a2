"""Stream a part to a server in chunks, as a VI does, and print its verdict. The signal is simulated."""

import numpy as np

import mskacnn
from mskacnn.bridge.server import ANY_FREE_PORT, Server

RATE_HZ = 25_600
CHUNK_SAMPLES = 2_560

# Noise with an impact 107 times a second stands in for DAQmx Read.
time_s = np.arange(3 * RATE_HZ) / RATE_HZ
since_impact_s = time_s % (1 / 107)
samples = 3 * np.exp(-800 * since_impact_s) * np.sin(2 * np.pi * 3400 * since_impact_s)
samples += np.random.default_rng(0).normal(0, 0.1, len(samples))

# On a line, `mskacnn serve` runs by itself, and the client is given its endpoint.
with Server(["cwru-drive-end"], ANY_FREE_PORT) as server, mskacnn.Client(server.endpoints[0]) as client:
    part = client.start("SN-0001", [client.channel("drive end", sample_rate_hz=RATE_HZ, unit="g")])
    for start in range(0, len(samples), CHUNK_SAMPLES):
        for window in part.push(samples[start : start + CHUNK_SAMPLES]).windows:
            print(f"window at {window.start_sample / RATE_HZ:.2f} s: {window.verdict.word}")
    reply = part.end()

print(f"part {reply.part_id}: {reply.verdict_word}. {reply.reason}")
