"""Parse numbers in any locale's notation, and recover the sample rate from a rounded sample interval."""

import math
import re
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from numbers import Real

FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates such a cell, unless it starts with an apostrophe
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([ ',.])\d{3}(\1\d{3})*(?:(?!\1)[.,](\d*))?")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_NUMBER_WITH_UNIT = re.compile(r"(.*?\d\.?)(?:[\s,;|]*([^\W\d_].*|/.*)|[\s,;|]+(1/.*))")
# The text that loggers, C libraries and spreadsheets write instead of a failed reading.
FAILED_READING = re.compile(
    r"[-+\u2212]?(q?nan(\(\w*\))?|inf(inity)?|\u221e|out of range|1[.,]#[a-z]+\d*"
    r"|over([ _-]?(load|range|flow))?|under([ _-]?(range|flow))?)"
    r"|open( ?(circuit|tc))?|short|burn ?out|o\.?l\.?|ovl|ovld|ovr|ovf|err(or)?|invalid|no ?(data|signal)|n\.?c\.?"
    r"|na|n/a|null|none|-+|\+{3,}|#(n/a|nv|\w[\w/]*[!?])",
    re.IGNORECASE,
)
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_HOMOGLYPHS = str.maketrans("\u00a0\u202f\u2009\u2019\u2212", "   '-") | _FULL_WIDTH_TO_ASCII
# ADCs divide a clock, so their rates are products of powers of 2 and 5, times one of these factors.
_CLOCK_FACTORS = (1, 3, 1 / 3, 7, 9)
_BASE_RATES_HZ = sorted(2**twos * 5**fives for twos in range(18) for fives in range(9))


def is_ambiguous(text: str) -> bool:
    """Return whether the separator in `text` may be a decimal mark or a thousands separator, as in 12.000."""
    return _AMBIGUOUS_NUMBER.fullmatch(text.strip()) is not None


def is_failed_reading(text: str) -> bool:
    """Return whether `text` stands for a failed reading, or has only punctuation such as #### or ***."""
    return FAILED_READING.fullmatch(text) is not None or not any(map(str.isalnum, text))


def split_unit(text: str) -> tuple[str, str]:
    """Split `text` into its number and its unit, which may be empty: `900 1/min` gives `900` and `1/min`."""
    text = text.translate(_HOMOGLYPHS).strip()
    match = None if parse_number(text) is not None else _NUMBER_WITH_UNIT.fullmatch(text)
    return (match[1], match[2] or match[3]) if match else (text, "")


def parse_number(text: str) -> float | None:
    """Return the finite number in `text`, or None. A single point or comma is a decimal mark."""
    text = text.translate(_HOMOGLYPHS).strip()
    if not _PLAIN_NUMBER.fullmatch(text):
        if not (grouped := _GROUPED_NUMBER.fullmatch(text)):
            return None
        text = text.replace(grouped[1], "")
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def to_number(value: object) -> float | None:
    """Return a property's value if it is a finite number, or text that can be read as one in only one way."""
    if isinstance(value, str):
        return None if is_ambiguous(value) else parse_number(value)
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) else None


@lru_cache
def round_rate(rate_hz: float, relative_error: float) -> float:
    """Round to the fewest significant digits within `relative_error`: 1 / 9.999999999999999e-05 is 10 kHz."""
    rounded = (float(f"{rate_hz:.{digits}g}") for digits in range(3, 18))
    return next((candidate for candidate in rounded if abs(candidate - rate_hz) <= relative_error * rate_hz), rate_hz)


def estimate_rounding_error(text: str) -> float:
    """Return half a unit in the last digit of `text`. Spreadsheets drop trailing zeros, so 0.001 means 0.001000."""
    try:
        number = Decimal(text.replace(",", "."))
        last_digit = int(number.as_tuple().exponent)
    except InvalidOperation, ValueError:
        return 0.0
    return 0.5 * 10.0 ** min(last_digit, number.adjusted() - 2 if "e" in text.lower() else 0, -6)


@lru_cache
def infer_rates(interval_text: str, seconds_per_unit: float = 1.0) -> frozenset[float]:
    """Return the likely rates in Hz for a rounded interval: 6,400 (not 6,410) for 0.000156; several for 0.000020."""
    interval = parse_number(interval_text)
    if not interval or interval < 0:
        return frozenset()
    rate_hz, tolerance = 1 / interval / seconds_per_unit, 1.001 * estimate_rounding_error(interval_text) / interval
    for factor in _CLOCK_FACTORS:
        if rates_hz := {p * factor for p in _BASE_RATES_HZ if abs(rate_hz / (p * factor) - 1) <= tolerance}:
            return frozenset(map(float, rates_hz))
    return frozenset([round_rate(rate_hz, tolerance)])
