import numpy as np

from mskacnn.analysis.values import ValueMeter

RATE_HZ = 25_600


def measure_values(
    samples, *, rate_hz=RATE_HZ, rpm=1800, expected_rpm=None, unit="g", span_s=6, bands=(), reference=None
):
    """Measure `samples` in spans, as the scorer does. With `expected_rpm`, `rpm` is known only at a span's end."""
    span = round(span_s * rate_hz)
    meter = ValueMeter(
        sample_rate_hz=rate_hz,
        span_samples=span,
        unit=unit,
        reference=reference,
        bands=bands,
        expected_rpm=expected_rpm or rpm,
        possible_rpm=expected_rpm and (0.92 * expected_rpm, 1.08 * expected_rpm),
    )
    first_chunk, *other_chunks = np.split(samples.astype(np.float32), range(round(1.2 * span), len(samples), span))
    meter.push(first_chunk)
    for span_count, chunk in enumerate(other_chunks, 1):
        meter.end_span(span_count * span, rpm)
        meter.push(chunk)
    meter.end_segment(rpm)
    return meter.finish()


def make_sine(frequency_hz, rms, duration_s=2, rate_hz=RATE_HZ):
    return rms * np.sqrt(2) * np.sin(2 * np.pi * frequency_hz * np.arange(round(duration_s * rate_hz)) / rate_hz + 1)


def make_acceleration_sine(frequency_hz, velocity_um_s, duration_s=2, rate_hz=RATE_HZ):
    return make_sine(frequency_hz, velocity_um_s * 1e-6 * 2 * np.pi * frequency_hz / 9.80665, duration_s, rate_hz)
