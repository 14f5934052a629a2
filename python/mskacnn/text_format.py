"""Counts and lists in messages."""

import unicodedata
from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_truncated(texts: Sequence[str], max_items: int) -> str:
    """Join the first `max_items` of `texts` and count the rest, as in `a, b and 3 more`."""
    return ", ".join(texts[:max_items]) + (f" and {len(texts) - max_items:,} more" if len(texts) > max_items else "")


def format_list(names: Sequence[str], max_items: int = 20) -> str:
    """Return `join_truncated` of `names`, each in quotes."""
    return join_truncated([*map(repr, names[:max_items]), *names[max_items:]], max_items)


def normalize_serial(serial: str) -> str:
    """Return the identity of `serial`, which ignores letter case, Unicode composition and surrounding space."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", serial.strip()).casefold())
