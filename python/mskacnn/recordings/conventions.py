"""The table of the names and locations under which instruments store metadata. To support a maker, add rows."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple


class Field(Enum):
    UNIT = "the unit of the samples, after scaling"
    AXIS_UNIT = "the unit of the x axis"
    INCREMENT = "the sample interval, which takes precedence over a time channel"
    RATE = "the sample rate"
    INTERVAL = "the sample interval, or the period between recordings"
    SPEED = "the shaft speed"
    PART_SERIAL = "the part's serial number"
    SERIAL = "a serial number: the part's, unless the header has an INSTRUMENT key"
    INSTRUMENT = "shows that the header describes the instrument"
    NAME = "the channel's name, or a list with one for each column"
    QUANTITY = "what the channel measures"
    SCALE = "the factor from the stored samples to UNIT"
    OFFSET = "added after SCALE"
    INTEGER_SCALE = "like SCALE, but already applied to floating-point samples"
    INTEGER_OFFSET = "added after INTEGER_SCALE"
    SAMPLES = "the field of a struct that holds its samples"
    WRAPPER = "a struct whose fields belong to its parent"
    HEADER = "a struct that holds only metadata"
    LOCATION = "a prefix or struct whose keys apply to the whole file or group"


_RPM_UNIT = "(in)?(?P<unit>rpm|[1u]min|min1|hz|rps|rads)?"
_SHAFT = "(earlier)?(shaft|motor|spindle|rotor|rotation|rotational|rotating|running|test|actual|measured)?"
_SERIAL = "(serial(number|num|no|nr)?|serien(nummer|nr)|sn)"
_COMMON = "common usage"

# (field, pattern, source). A pattern matches a key from `normalize_key`; the key of a value in a header struct is its
# whole path. The group `unit` captures a unit in the key. An earlier row takes precedence over a later one.
CONVENTIONS = (
    (Field.UNIT, "unitstring", "NI TDMS waveforms"),
    (Field.UNIT, "niunitdescription", "NI DAQmx"),
    (Field.UNIT, "quantitylabel", "Siemens Testlab, MATLAB export"),
    (Field.UNIT, "(engineering|physical|signal|channel)?units?|einheit", _COMMON),
    (Field.UNIT, "(vertical|y|v)units?", "oscilloscopes: Tektronix, Keysight, Yokogawa"),
    (Field.AXIS_UNIT, "wfxunitstring", "NI TDMS waveforms"),
    (Field.AXIS_UNIT, "xvaluesquantitylabel", "Siemens Testlab, MATLAB export"),
    (Field.AXIS_UNIT, "(horizontal|x|h)units?", "oscilloscopes: Tektronix, Keysight, Yokogawa"),
    (Field.INCREMENT, "wfincrement", "NI TDMS waveforms"),
    (Field.INCREMENT, "dt", "NI LabVIEW waveforms"),
    (Field.INCREMENT, "xvaluesincrement", "Siemens Testlab, MATLAB export"),
    (Field.RATE, "(sampl(e|ing)(rate|freq|frequency)|abtast(rate|frequenz)|fs|sr)(in)?(?P<unit>k?hz)?", _COMMON),
    (Field.RATE, "scanrate(?P<unit>k?hz)?", "Measurement Computing DAQami"),
    (Field.RATE, "analogsampleratehz", "Saleae Logic 1, MATLAB export"),
    (Field.INTERVAL, "((sampl(e|ing)|time)(interval|period|step)|delta[tx])(?P<unit>[mun\u03bc]?s)?", _COMMON),
    (Field.INTERVAL, "([xt]?increment|[xt]inc|hresolution)(?P<unit>[mun\u03bc]?s)?", "Rigol, Keysight, Yokogawa"),
    (Field.INTERVAL, "tinterval", "Pico Technology PicoScope, MATLAB export"),
    (Field.SPEED, f"{_SHAFT}(?P<unit>rpm)(in)?(rpm|[1u]min|min1)?", _COMMON),
    (Field.SPEED, f"{_SHAFT}(speed|drehzahl|(shaft|rotation)(rate|frequency)){_RPM_UNIT}", _COMMON),
    (Field.SPEED, "(earlier)?nicmspeed", "NI condition monitoring, in rpm"),
    (Field.PART_SERIAL, f"(part|dut|uut|motor|product){_SERIAL}", _COMMON),
    (Field.SERIAL, _SERIAL, _COMMON),
    (Field.INSTRUMENT, "devicename", "Digilent WaveForms"),
    (Field.INSTRUMENT, "(vertical|horizontal)(scale|units?)|recordlength", "oscilloscopes: Tektronix, Siglent"),
    (Field.INSTRUMENT, "(instrument|recorder|logger|scope)(name|model|type)?|device(model|type)|firmware.*", _COMMON),
    (Field.NAME, "functionrecordname", "Siemens Testlab, MATLAB export"),
    (Field.NAME, "(channel|signal)?names?", "dSPACE ControlDesk and HBK, MATLAB exports"),
    (Field.NAME, "title", _COMMON),
    (Field.QUANTITY, "dacchanneltype", "NI FlexLogger"),
    (Field.SCALE, "quantityunittransformationfactor", "Siemens Testlab, which stores SI units"),
    (Field.OFFSET, "quantityunittransformationoffset", "Siemens Testlab"),
    (Field.SCALE, "scal(e|ing)factor", "the CF conventions for HDF5"),
    (Field.OFFSET, "addoffset", "the CF conventions for HDF5"),
    (Field.INTEGER_SCALE, "yinc", "Keysight oscilloscopes"),
    (Field.INTEGER_OFFSET, "yorg", "Keysight oscilloscopes"),
    (Field.SAMPLES, "data|values?|samples|signal|y|ydata", _COMMON),
    (Field.WRAPPER, "yvalues", "Siemens Testlab, MATLAB export"),
    (Field.HEADER, "xvalues|quantity|functionrecord", "Siemens Testlab, MATLAB export"),
    (Field.HEADER, ".*header", "HBK, MATLAB export: File_Header, and Channel_1_Header beside Channel_1_Data"),
    (Field.LOCATION, "testproperties", "NI FlexLogger"),
    (Field.LOCATION, "(file)?(header|info)|meta(data)?|settings|config|param(eter)?s", _COMMON),
)
_LOCATION = re.compile("|".join(f"^({pattern})" for field, pattern, _ in CONVENTIONS if field is Field.LOCATION))
_FILE_FIELDS = (Field.UNIT, Field.INCREMENT, Field.RATE, Field.INTERVAL, Field.SPEED, Field.PART_SERIAL, Field.SERIAL)


class KeyMatch(NamedTuple):
    row_index: int
    key: str
    field: Field | None
    unit: str  # the unit that the key states, or ""


@lru_cache(maxsize=4096)
def normalize_key(name: str) -> str:
    """Return the lowercase alphanumeric form of `name`: `Sample Rate (Hz)` becomes `sampleratehz`."""
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(maxsize=4096)
def match_key(key: str) -> KeyMatch:
    for row_index, (field, pattern, _) in enumerate(CONVENTIONS):
        if match := re.fullmatch(pattern, key):
            return KeyMatch(row_index, key, field, match.groupdict().get("unit") or "")
    return KeyMatch(len(CONVENTIONS), key, None, "")


def get_field(name: str) -> Field | None:
    return match_key(normalize_key(name)).field


@lru_cache(maxsize=1024)  # the channels of a file have the same keys
def _match_keys(keys: tuple[str, ...], field: Field) -> tuple[KeyMatch, ...]:
    return tuple(sorted(match for match in map(match_key, keys) if match.field is field))


def find_keys(properties: Mapping[str, Any], field: Field) -> tuple[KeyMatch, ...]:
    """Return the keys of `properties` that state `field`, in the table's order."""
    return _match_keys(tuple(properties), field)


def find_values(properties: Mapping[str, Any], field: Field) -> list[Any]:
    return [properties[match.key] for match in find_keys(properties, field)]


def find_text(properties: Mapping[str, Any], field: Field) -> str | None:
    """Return the first nonblank string that states `field`, stripped, or None."""
    texts = (value.strip() for value in find_values(properties, field) if isinstance(value, str))
    return next(filter(None, texts), None)


@lru_cache(maxsize=4096)
def strip_location(key: str) -> str:
    return _LOCATION.sub("", key)


def normalize_keys(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize the keys, and add those of a LOCATION without it: `Test_properties~RPM` also gives `rpm`."""
    normalized = {normalize_key(name): value for name, value in properties.items()}
    located = {short: value for key, value in normalized.items() if (short := strip_location(key)) != key}
    return {key: value for key, value in located.items() if match_key(key).field in _FILE_FIELDS} | normalized
