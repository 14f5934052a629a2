"""A model's metadata: the content of `model.json`, and the header of a trained `.h5` file."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from mskacnn.bearings import Bearing
from mskacnn.errors import ModelError
from mskacnn.frozen.migration import convert_to_format_3
from mskacnn.frozen.references import LineReference, ValueReference

FORMAT_VERSION = 3

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_MAX_FRACTION_LIMIT = 0.5


class WindowReference(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The limits on each window, learned from the good parts of one rig."""

    simulated: bool
    part_count: int = msgspec.field(name="parts")
    min_duration_s: _Positive
    limits_db: dict[str, tuple[float, float]]  # (low, high) for each measure of `checks.get_reasons_by_measure`
    typical_rms: _Positive

    def __post_init__(self) -> None:
        if reversed_limits := [name for name, (low, high) in self.limits_db.items() if not low < high]:
            raise ValueError(f"limits_db.{reversed_limits[0]} must be a low and then a high limit")


class FirstLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The limits of the first commissioning. Relearned limits must stay near them."""

    reference: WindowReference
    values: ValueReference | None
    lines: LineReference | None = None


class CountingRule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The maximum number of abnormal windows in a part that passes: consecutive, and as a fraction of all."""

    max_run_windows: Annotated[int, msgspec.Meta(ge=0)] = 2
    max_fraction: float = msgspec.field(default=0.1, name="max_share")

    def __post_init__(self) -> None:
        if not 0 <= self.max_fraction <= _MAX_FRACTION_LIMIT:
            raise ValueError(
                f"max_share is {self.max_fraction:g}; give a fraction from 0 to {_MAX_FRACTION_LIMIT}: 10% is 0.1"
            )


class GraphSignature(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The input and outputs of `model.pb` and `model.onnx`."""

    input: str = "vibration"
    outputs: tuple[str, ...] = ("probabilities", "rms", "window_verdict", "window_reason")
    batch_size: int | None = 1  # None for any


class ModelMetadata(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    architecture: str
    classes: tuple[str, ...]
    good_class: str | None  # None where no class is a good part, so that nothing passes
    sample_rate_hz: _Positive
    window_samples: Annotated[int, msgspec.Meta(gt=0)]
    unit: str | None = None
    band_hz: _Positive  # the highest frequency that the model uses
    bearing: Bearing | None = None
    rpm_range: tuple[_Positive, _Positive] | None = None
    sensitivity_mv_per_g: _Positive | None = None  # for signals in volts that state no sensitivity
    start_s: Annotated[float, msgspec.Meta(ge=0)] | None = None
    stop_s: float | None = None
    reference: WindowReference | None = None
    line_reference: LineReference | None = None
    value_reference: ValueReference | None = None
    first_limits: FirstLimits | None = None
    rule: CountingRule = CountingRule()
    trained_on: dict[str, Any] = {}
    validation: dict[str, Any] = {}
    graph: GraphSignature | None = None  # set by freezing, like `files`
    files: dict[str, str] = {}  # SHA-256 by file name

    @property
    def faults(self) -> tuple[str, ...]:
        return tuple(name for name in self.classes if name != self.good_class)

    @property
    def good_index(self) -> int | None:
        return None if self.good_class is None else self.classes.index(self.good_class)

    @property
    def has_measured_reference(self) -> bool:
        return self.reference is not None and not self.reference.simulated

    def __post_init__(self) -> None:
        if self.good_class is not None and self.good_class not in self.classes:
            raise ValueError(f"good_class {self.good_class!r} is not among the classes")
        if self.rpm_range and self.rpm_range[0] > self.rpm_range[1]:
            raise ValueError(f"rpm_range must be a low and then a high speed, not {list(self.rpm_range)}")

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


class _FormatHeader(msgspec.Struct):
    format_version: int


def parse_metadata(text: bytes | str, source: Path) -> ModelMetadata:
    """Decode the JSON `text` of any supported format. Raise `ModelError`, naming `source`, if it is invalid."""
    try:
        text = text.decode("utf-8-sig") if isinstance(text, bytes) else text  # Notepad may add a byte-order mark
        version = msgspec.json.decode(text, type=_FormatHeader).format_version
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{source}: is in model format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade mskacnn."
            )
        if version < FORMAT_VERSION:
            return msgspec.convert(convert_to_format_3(msgspec.json.decode(text)), ModelMetadata)
        return msgspec.json.decode(text, type=ModelMetadata)
    except (ValueError, LookupError, TypeError, AttributeError) as error:  # the last three from converting
        raise ModelError(
            f"{source}: is damaged ({error}). Correct that and run freeze-model, or copy the model again."
        ) from error
