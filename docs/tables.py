"""Writes the manual's tables of rules, values and flags from the code: `python docs/tables.py`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mskacnn.decision.values import DEFINITIONS, FLAGS
from mskacnn.reports.rule_tables import describe_rules

PAGES = [Path(__file__).parent / "reference" / name for name in ("verdicts.md", "values.md")]
RULE_MEANINGS = {
    "not_scored": "The point could not be scored.",
    "invalid_signal": "The samples do not show the part's vibration.",
    "wrong_conditions": "The test is not the one that the limits are for.",
    "set_limit": "A value is outside a limit that you set.",
    "fault_lines": "The fault lines are strong, or the lines and the network agree.",
    "network": "The network is sure of a fault, or tones at a race's rate support it.",
    "far_past_limit": "A lasting value is far past its learned limit.",
    "record_failed": "The part has failed before, and may not be tested again.",
    "incomplete_test": "Something is missing, so the part cannot pass.",
    "learned_limit": "A value is past its learned limit.",
    "record_pending": "The part needs another pass.",
    "within_limits": "Every value is within its limit.",
    "undecided": "A value is not a number.",
}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def render_page(text: str) -> str:
    """Return `text` with a new table after each line `<!-- generated: NAME -->`."""
    rules = [
        (f"`{row['rule']}`", RULE_MEANINGS[row["rule"]], f"`{row['verdict']}`", row["cause"], f"`{row['condition']}`")
        for row in describe_rules()
    ]
    values = [
        (f"`{name}`", value.description, "the model's" if value.unit is None else value.unit, value.group)
        for name, value in DEFINITIONS.items()
    ]
    flags = [(f"`{name}`", flag.description, flag.group) for name, flag in FLAGS.items()]
    tables = {
        "rules": format_table(("rule", "meaning", "verdict", "cause", "condition"), rules),
        "values": format_table(("value", "meaning", "unit", "group"), values),
        "flags": format_table(("flag", "raised if", "group"), flags),
    }
    return re.sub(r"(<!-- generated: (\w+) -->\n)(?:\|.*\n)*", lambda match: match[1] + tables[match[2]], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text("utf-8")), "utf-8", newline="\n")
