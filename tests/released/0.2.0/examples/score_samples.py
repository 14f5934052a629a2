"""Score samples as they arrive, in your own program. The signal here is simulated."""

import mskacnn
from mskacnn.simulation import Part, Rig, simulate

CHUNK_SAMPLES = 4800

model = mskacnn.load_model("6202-simulated")
rig = Rig.draw(mskacnn.Bearing.named("6202"), rpm=1500, sample_rate_hz=48_128)

for label in ("normal", "inner_race"):
    samples = simulate(rig, Part(label), duration_s=3, seed=1)

    # One scorer for each channel of each part. Leave out `simulated` for real signals.
    scorer = mskacnn.Scorer(model, sample_rate_hz=48_128, unit="g", simulated=True)
    for start in range(0, len(samples), CHUNK_SAMPLES):
        for window in scorer.push(samples[start : start + CHUNK_SAMPLES]):
            if window.start_sample == 0:
                print(f"First window: {window.verdict.word}, RMS {window.rms:.3f} g")
    _, result = scorer.finish()

    print(f"Simulated {label}: {result.verdict.word}. {result.reason}")
