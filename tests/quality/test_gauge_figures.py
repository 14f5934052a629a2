"""The figures of a gauge study, from given values."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from mskacnn.decision.values import Value
from mskacnn.errors import ManifestError, UsageError
from mskacnn.frozen.references import Limit
from mskacnn.quality.gauge.report import build_study_rows, write_study_page
from mskacnn.quality.gauge.runs import GaugeRun, Readings, RunSource, build_design
from mskacnn.quality.gauge.statistics import analyse_variance, compute_control_limits, compute_range_constants
from mskacnn.quality.gauge.study import KnownValue, build_study
from mskacnn.scoring import PlanMetadata

# The worked example of AIAG's Measurement Systems Analysis manual, 4th edition: a line for each part, with three trials
# by each of three appraisers. We have not read the manual. The data and the tables are as a public test suite quotes
# them from it and from Minitab. Minitab's own "Example of Crossed Gage R&R Study" (support.minitab.com) confirms the
# interaction's p of 0.974, the contributions of 7.76% and 92.24%, the %GRR of 27.86, and the ndc of 4.
AIAG = np.reshape(
    [
        [0.29, 0.41, 0.64, 0.08, 0.25, 0.07, 0.04, -0.11, -0.15],
        [-0.56, -0.68, -0.58, -0.47, -1.22, -0.68, -1.38, -1.13, -0.96],
        [1.34, 1.17, 1.27, 1.19, 0.94, 1.34, 0.88, 1.09, 0.67],
        [0.47, 0.50, 0.64, 0.01, 1.03, 0.20, 0.14, 0.20, 0.11],
        [-0.80, -0.92, -0.84, -0.56, -1.20, -1.28, -1.46, -1.07, -1.45],
        [0.02, -0.11, -0.21, -0.20, 0.22, 0.06, -0.29, -0.67, -0.49],
        [0.59, 0.75, 0.66, 0.47, 0.55, 0.83, 0.02, 0.01, 0.21],
        [-0.31, -0.20, -0.17, -0.63, 0.08, -0.34, -0.46, -0.56, -0.49],
        [2.26, 1.99, 2.01, 1.80, 2.12, 2.19, 1.77, 1.45, 1.87],
        [-1.36, -1.25, -1.31, -1.68, -1.62, -1.50, -1.49, -1.77, -2.16],
    ],
    (10, 3, 3),
)
# VDA volume 5 (2011), table 8: 50 readings of a standard of 6.002 mm, with a tolerance of 0.06 mm. They and the printed
# results are as a public validation suite quotes them. Each digit here counts micrometres above 5.999 mm.
VDA_MM = (
    5.999 + np.reshape([int(digit) for digit in "23223221022123333331310332210012232211001232332322"], (1, 1, 50)) / 1e3
)
SOURCE = RunSource(Path("study.csv"), ManifestError, "take rows out", "--where")


def make_study(
    measured, limit=None, *, references=(), name="rms", unit="g", learned=False, channels=("DE",), extra_values=None
):
    """Build a study of `measured[part, operator, repeat]`. `extra_values` maps a run's number to further values."""
    runs, values = [], []
    for number, ((part, operator, _), reading) in enumerate(np.ndenumerate(measured)):
        runs.append(GaugeRun(f"P{part + 1}", "ABCDEFGH"[operator], f"line {number + 2}", f"{number}.tdms"))
        run_values = [
            Value(name, float(reading), unit, limit, learned),
            *(extra_values(number) if extra_values else ()),
        ]
        values.append(
            {point: [*run_values, Value("peak", number + index / 8, "g")] for index, point in enumerate(channels)}
        )
    readings = Readings(
        source=SOURCE, plan=PlanMetadata(name="m", sha256="0"), design=build_design(runs, SOURCE), values=values
    )
    return build_study(readings, [KnownValue.parse(text) for text in references])


def make_first_row(*arguments, **options):
    return build_study_rows(make_study(*arguments, **options))[0]


def test_the_aiag_example_gives_the_published_tables():
    variances, lines, pooled = analyse_variance(AIAG)
    assert [line.degrees_of_freedom for line in lines] == [9, 2, 18, 60]
    assert [line.sum_of_squares for line in lines] == approx([88.3619, 3.1673, 0.3590, 2.7589], abs=5e-5)
    assert [line.f_ratio for line in lines[:3]] == approx([492.291, 79.406, 0.434], abs=5e-4)
    assert lines[2].p_value == approx(0.974, abs=5e-4)
    assert pooled[-1][1:3] == approx((78, 3.1179), abs=5e-5)
    assert (variances.repeatability, variances.operator, variances.grr) == approx((0.03997, 0.05146, 0.09143), abs=5e-6)
    assert 100 * variances.grr / variances.total == approx(7.76, abs=0.005)

    row = make_first_row(AIAG, Limit(-4, 4))
    percents = [row[f"{name}_percent"] for name in ("grr", "repeatability", "reproducibility", "part")]
    assert percents == approx([27.86, 18.42, 20.90, 96.04], abs=0.005)
    assert row["tolerance_percent"] == approx(100 * 6 * math.sqrt(0.09143) / 8, abs=0.005)
    assert (row["ndc"], row["interaction_pooled"], row["rating"]) == (4, True, "marginal")


def test_the_vda_example_of_a_type_1_study():
    row = make_first_row(VDA_MM, Limit(5.97, 6.03), references=["rms=6.002"])
    sd_mm, bias_mm = 0.000995, 0.000635 * math.sqrt(3)  # it prints these as uncertainties, and the indices follow
    assert (row["grr_sd"], row["bias"]) == approx((sd_mm, -bias_mm), abs=5e-7)
    assert (row["cg"], row["cgk"]) == approx((0.012 / (6 * sd_mm), (0.006 - bias_mm) / (3 * sd_mm)), abs=0.002)
    assert row["bias_p_value"] == approx(stats.ttest_1samp(VDA_MM.ravel(), 6.002).pvalue, rel=1e-4)
    assert (row["study"], row["rating"], row["has_grr"]) == ("type_1", "acceptable", False)
    assert list(row) == list(make_first_row(AIAG))


def test_control_limits_have_the_standard_constants():
    assert compute_range_constants(2) == approx((2 / math.sqrt(math.pi), math.sqrt(2 - 4 / math.pi)), abs=2e-4)
    range_limits, mean_limits = compute_control_limits(AIAG)
    assert np.divide(range_limits, range_limits.centre) == approx([0, 1, 2.574], abs=1e-3)
    assert (mean_limits.upper - mean_limits.centre) / range_limits.centre == approx(1.023, abs=1e-3)
    assert "1 range over its limit: 'P4 by B'" in make_first_row(AIAG)["remarks"][-1]


def test_the_components_of_a_large_study_match_the_simulated_variances():
    normal = np.random.default_rng(0).normal
    measured = normal(0, 3, (400, 1, 1)) + normal(0, 2, (1, 400, 1)) + normal(0, 0.5, (400, 400, 1))
    variances, _, pooled = analyse_variance(measured + normal(0, 1, (400, 400, 3)))
    assert not pooled
    assert (variances.part, variances.operator) == approx((9, 4), rel=0.2)
    assert (variances.interaction, variances.repeatability) == approx((0.25, 1), rel=0.02)


@given(
    shape=st.tuples(st.integers(2, 8), st.integers(1, 4), st.integers(2, 4)),
    sds=st.tuples(*[st.sampled_from([0, 0.3, 30])] * 3),
    scale=st.sampled_from([1e-6, -1.0, 1e4]),
    seed=st.integers(0, 1000),
)
def test_figures_do_not_depend_on_unit_offset_or_order(shape, sds, scale, seed):
    rng, (parts, operators, _) = np.random.default_rng(seed), shape
    sizes = [(parts, 1, 1), (1, operators, 1), (parts, operators, 1), shape]
    measured = sum(rng.normal(0, sd, size) for sd, size in zip((*sds, 1), sizes, strict=True))
    variances, lines, pooled = analyse_variance(measured)
    for table in filter(None, (lines, pooled)):
        assert sum(line.sum_of_squares for line in table) == approx(measured.var() * measured.size)
        assert sum(line.degrees_of_freedom for line in table) == measured.size - 1
    assert min(variances.part, variances.operator, variances.interaction) >= 0
    assert 0 < variances.to_percent_of_total(variances.grr) <= 100

    shuffled = rng.permuted(measured[rng.permutation(parts)][:, rng.permutation(operators)], axis=2)
    other = analyse_variance((shuffled + 1e5) * scale).variances
    assert (other.grr / scale**2, other.part / scale**2) == approx((variances.grr, variances.part), rel=1e-6)


def test_one_operator_gives_repeatability_alone():
    study = make_study(AIAG[:, :1])
    assert study.values[0].anova.lines[0].f_ratio == approx(stats.f_oneway(*AIAG[:, 0]).statistic)
    assert study.values[0].variances.grr == approx(AIAG[:, 0].var(axis=1, ddof=1).mean())
    assert study.design.kind == "repeatability"
    assert "no reproducibility" in study.remarks[0]


def test_parts_that_do_not_differ_leave_all_to_the_gauge():
    row = make_first_row(AIAG - AIAG.mean(axis=(1, 2), keepdims=True))
    assert (row["grr_percent"], row["ndc"], row["rating"]) == (100, 1, "unacceptable")
    assert "Choose parts that span" in row["remarks"][0]


@pytest.mark.parametrize(
    ("measured", "limit", "options", "tolerance"),
    [
        (AIAG, Limit(max=5), {}, 2 * (5 - AIAG.mean())),
        (AIAG, Limit(min=-3), {}, 2 * (3 + AIAG.mean())),
        (AIAG, Limit(max=-1), {}, None),
        (AIAG, Limit(1, 1), {}, None),
        (AIAG, Limit(max=1e308), {}, None),
        (AIAG, Limit(max=5), {"learned": True}, None),
        (AIAG, Limit(-3, 5), {"learned": True}, 2 * (3 + AIAG.mean())),
        (AIAG, Limit(max=5), {"name": "partial_velocity_high_um_s"}, None),
        (VDA_MM, Limit(max=7), {}, 7),
        (VDA_MM, Limit(max=7), {"name": "burst_db", "unit": "dB"}, None),
        (VDA_MM, Limit(max=7), {"name": "speed_rpm", "unit": "rpm"}, None),
        (VDA_MM, Limit(min=5), {}, None),
    ],
)
def test_only_set_limits_give_a_tolerance(measured, limit, options, tolerance):
    row = make_first_row(measured, limit, **options)
    assert row["has_tolerance"] == (tolerance is not None)
    assert row["tolerance"] == approx(tolerance or 0, rel=1e-5)


@pytest.mark.parametrize(
    ("measured", "limit", "references", "rating"),
    [
        (AIAG, Limit(-10, 10), [], "acceptable"),
        (AIAG, Limit(-3, 3), [], "unacceptable"),
        (VDA_MM, Limit(5.97, 6.03), [], "not rated"),
        (VDA_MM, None, ["rms=6.002"], "not rated"),
        (VDA_MM, Limit(5.99, 6.01), [], "unacceptable"),
        (VDA_MM, Limit(5.97, 6.03), ["de:RMS = 6,0040"], "unacceptable"),
    ],
)
def test_ratings(measured, limit, references, rating):
    assert make_first_row(measured, limit, references=references)["rating"] == rating


@pytest.mark.parametrize(
    ("references", "message"),
    [
        (["rms"], "is not NAME=NUMBER"),
        (["rms=nan"], "is not NAME=NUMBER"),
        (["rms=1,797"], "may group thousands"),
        (["level=1"], "no value 'level'. Choose from 'rms', 'peak'"),
        (["rms=1"], "measured at 'cw/DE', 'ccw/DE'"),
        (["NDE:rms=1"], "Name one of these points"),
        (["cw/DE:rms=1", "CW/de:rms=2"], "given twice"),
    ],
)
def test_a_reference_must_name_one_value(references, message):
    with pytest.raises(UsageError, match=message):
        make_study(VDA_MM, references=references, channels=["cw/DE", "ccw/DE"])


def test_values_that_cannot_be_studied_are_left_out_with_a_remark():
    def make_extra_values(number):
        yield from [Value("speed_rpm", 1800.0 + number, "rpm")] * (number != 3)
        yield Value("kurtosis", 3 + 1e-9 * number, "")
        yield Value("tone_over_good_hz", 100.0 * (number // 9), "Hz")
        yield Value("loudest_rms", float(number), "g" if number else "V")

    study = make_study(AIAG, extra_values=make_extra_values)
    assert [value.name for value in study.values] == ["rms", "peak"]
    remarks = " ".join(study.remarks)
    assert "speed_rpm. Not measured in 1 of 90 runs (line 5)" in remarks
    assert "kurtosis. It does not vary at all" in remarks
    assert "tone_over_good_hz. It does not vary between repeats" in remarks
    assert "loudest_rms. The runs have different units" in remarks
    assert "smaller" not in remarks


def test_a_small_study_has_a_remark():
    assert "5 parts where at least 10 are usual, and 2 operators where" in make_study(AIAG[:5, :2]).remarks[0]
    assert "10 repeats where at least 25" in make_study(VDA_MM[..., :10]).remarks[0]


@pytest.mark.parametrize(("measured", "chart_count"), [(AIAG, 6), (AIAG[:, :1], 4), (VDA_MM, 1)])
def test_each_kind_of_study_has_its_charts_with_every_point_inside(measured, chart_count, tmp_path):
    write_study_page(tmp_path / "page.html", make_study(measured, Limit(-4, 8)))
    svgs = re.findall(r'<svg viewBox="0 0 (\d+) (\d+)" role(.*?)</svg>', (tmp_path / "page.html").read_text("utf-8"))
    assert len(svgs) == 2 * chart_count
    for width_px, height_px, svg in svgs:
        coordinates = np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", svg), float)
        assert coordinates.min() >= 0
        assert (coordinates.max(axis=0) <= (int(width_px), int(height_px))).all()
