"""Pieces of messages for people: spelling suggestions, durations and lists of names."""

import difflib
from collections.abc import Iterable, Sequence


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid word that is most like `word`, if its likeness reaches `cutoff` (0 to 1)."""
    by_lower_case = {option.lower(): option for option in valid}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def hint(word: str, valid: Iterable[str]) -> str:
    """A suggestion to end an error's message with, or nothing if no valid word is close."""
    meant = nearest(word, valid, 0.6)
    return f"; did you mean {meant}?" if meant else ""


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.{int(seconds < 10)}f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def first_few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
