"""Metadata of the Case Western Reserve University (CWRU) Bearing Data Center's files, which they do not contain."""

from pathlib import Path
from typing import Any, NamedTuple

from mskacnn.recordings.contents import StoredChannel

_SERIES = (("DE", 12_000), ("DE", 48_000), ("FE", 12_000))  # (faulty end, rate in Hz)
# (label, fault size in mils, clock position) -> each series' file numbers at 0 to 3 hp, or the first of four in a row.
_FILE_NUMBERS: dict[tuple[str, int, int | None], tuple[int | tuple[int | None, ...], ...]] = {
    ("normal", 0, None): ((), 97, ()),
    ("inner_race", 7, None): (105, 109, 278),
    ("inner_race", 14, None): (169, 174, 274),
    ("inner_race", 21, None): (209, (213, 214, 215, 217), 270),
    ("inner_race", 28, None): (3001, (), ()),
    ("ball", 7, None): (118, 122, 282),
    ("ball", 14, None): (185, 189, 286),
    ("ball", 21, None): (222, 226, 290),
    ("ball", 28, None): (3005, (), ()),
    ("outer_race", 7, 6): (130, 135, 294),
    ("outer_race", 7, 3): (144, 148, 298),
    ("outer_race", 7, 12): ((156, 158, 159, 160), 161, (302, 305, 306, 307)),
    ("outer_race", 14, 6): (197, 201, (313,)),
    ("outer_race", 21, 6): (234, 238, (315,)),
    ("outer_race", 21, 3): (246, 250, (None, 316, 317, 318)),
    ("outer_race", 21, 12): (258, 262, ()),
    ("outer_race", 14, 3): ((), (), (310, 309, 311, 312)),
}
_VARIABLE_NUMBER_BY_FILE_NUMBER = {174: 173} | {3001 + hp: 56 + hp for hp in range(4)}
_VARIABLE_NUMBER_BY_FILE_NUMBER |= {3005 + hp: 48 + hp for hp in range(4)}
_SHORT_48K_SAMPLES = {174: 63_000, 148: 124_000, 161: 124_000, 250: 124_000, 262: 124_000}
_FAULT_CODE_BY_LABEL = {"inner_race": "IR", "outer_race": "OR", "ball": "B"}
MANIFEST_COLUMNS = (
    *("path", "label", "bearing", "channel", "sample_rate_hz", "rpm"),
    *("load_hp", "fault_size_in", "position", "end", "standard"),
)
_NOMINAL_RPM = (1797, 1772, 1750, 1730)


class CwruRecord(NamedTuple):
    number: int
    label: str
    end: str
    fault_mils: int
    position: int | None
    load_hp: int
    sample_rate_hz: int

    @property
    def prefix(self) -> str:
        """The prefix of the record's MATLAB variables, such as `X105`."""
        return f"X{_VARIABLE_NUMBER_BY_FILE_NUMBER.get(self.number, self.number):03}"

    @property
    def variable(self) -> str:
        """The MATLAB variable of the sensor at the tested bearing, such as `X105_DE_time`."""
        return f"{self.prefix}_{self.end}_time"

    def to_manifest_row(self, path: Path, stated_rpm: float | None) -> dict[str, Any]:
        """Return the row's cells. Each fault type, size and end is assumed to be one bearing, used at every load."""
        is_healthy = self.label == "normal"
        bearing = "healthy" if is_healthy else f"{self.end}_{_FAULT_CODE_BY_LABEL[self.label]}{self.fault_mils:03}"
        is_standard = self.end == "DE" and self.fault_mils <= 21 and self.position in (None, 6)
        rpm = stated_rpm or _NOMINAL_RPM[self.load_hp]
        common_cells = (path, self.label, bearing, self.variable, self.sample_rate_hz, rpm)
        cwru_cells = (self.load_hp, self.fault_mils / 1000, self.position, self.end, "yes" if is_standard else "no")
        return dict(zip(MANIFEST_COLUMNS, common_cells + cwru_cells, strict=True))

    def has_length(self, sample_count: int) -> bool:
        """Return whether `sample_count` fits the original, which rules out a resampled copy of the same name."""
        if self.sample_rate_hz == 12_000:
            return 115_000 < sample_count < 130_000
        min_count = _SHORT_48K_SAMPLES.get(self.number, 300_000 if self.load_hp else 240_000)
        return min_count < sample_count < (500_000 if self.load_hp else 1.1 * min_count)


_RECORD_BY_NUMBER = {
    number: CwruRecord(number, label, end, mils, position, load_hp, rate_hz)
    for (label, mils, position), row in _FILE_NUMBERS.items()
    for (end, rate_hz), numbers in zip(_SERIES, row, strict=True)
    for load_hp, number in enumerate(range(numbers, numbers + 4) if isinstance(numbers, int) else numbers)
    if number
}


def identify_record(path: Path, channels: list[StoredChannel]) -> CwruRecord | None:
    """Return the CWRU record whose file number, variable name and length all match, or None."""
    record = _RECORD_BY_NUMBER.get(int(path.stem)) if path.stem.isdecimal() else None
    is_original = record and any(c.name == record.variable and record.has_length(c.count) for c in channels)
    return record if is_original else None


def add_known_metadata(path: Path, channels: list[StoredChannel]) -> None:
    """Set the speed and sample rate of CWRU's `channels`, and skip those that are not at the tested bearing."""
    record = identify_record(path, channels)
    for channel in channels:
        prefix = channel.name.partition("_")[0]
        if rpm := channel.properties.get(f"{prefix.casefold()}rpm"):
            channel.properties.setdefault("rpm", rpm)
        if record is None:
            continue
        if prefix != record.prefix:
            channel.skip_reason = f"not part of CWRU record {record.number}"
            continue
        channel.known_rates_hz = [record.sample_rate_hz]
        if channel.name != record.variable:
            channel.skip_reason = f"not the sensor at the bearing that CWRU record {record.number} tests"
