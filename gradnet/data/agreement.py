"""How the peers' profiles combine. Each function takes them by peer, sorted by name."""

import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from gradnet.data.labels import FEW_CLASSES, MAX_CLASSES, Key, Task, is_whole, key_order
from gradnet.data.names import ignoring, name_key, quoted
from gradnet.data.profile import Class, Moments, Profile
from gradnet.errors import DataError
from gradnet.spelling import nearest

log = logging.getLogger("gradnet.data")

Profiles = Mapping[str, Profile]

_AMOUNT = re.compile(r"\W*\d[\d\W]*[^\W\d]{0,3}")  # Such as $1,200, 15% or 3 kg.
_PLACEHOLDERS = {"na", "null", "none", "nil", "missing", "-", "--", "."}


def check_columns(profiles: Profiles) -> None:
    (first, reference), *others = profiles.items()
    for peer, profile in others:
        if name_key(profile.label) != name_key(reference.label):
            raise DataError(
                f"peer {peer!r} has the label {quoted(profile.label)}, "
                f"but peer {first!r} has {quoted(reference.label)}"
            )
        lacking, extra = _only_in(reference, profile), _only_in(profile, reference)
        if lacking:
            cure = f"add it, or have {first!r} {ignoring(lacking[0])}"
            if alike := nearest(lacking[0], extra):
                cure = f"if its {quoted(alike)} is the same, rename that"
            raise DataError(
                f"peer {peer!r} has no column {quoted(lacking[0])}, which peer {first!r} has; "
                + cure
            )
        if extra:
            raise DataError(
                f"peer {peer!r} has a column {quoted(extra[0])}, which peer {first!r} lacks; "
                + ignoring(extra[0])
            )


def _only_in(profile: Profile, other: Profile) -> list[str]:
    known = set(map(name_key, other.columns))
    return [name for name in profile.columns if name_key(name) not in known]


def without_copies(profiles: Profiles) -> Profiles:
    first: dict[str, str] = {}
    for peer, profile in profiles.items():
        first.setdefault(profile.fingerprint, peer)
    return {peer: profiles[peer] for peer in first.values()}


def pool(parts: Sequence[tuple[int, Moments]]) -> tuple[float, float]:
    """The mean and standard deviation of all rows; the latter is 0 if it is mere rounding."""
    rows = sum(count for count, _ in parts)
    origin = parts[0][1].mean
    shift = math.fsum(count * (part.mean - origin) for count, part in parts) / rows
    squares = math.fsum(
        count * (part.variance + (gap := part.mean - origin - shift) * gap) for count, part in parts
    )
    mean, deviation = origin + shift, math.sqrt(squares / rows)
    return mean, deviation if deviation > 2 * sys.float_info.epsilon * abs(mean) else 0.0


def pool_columns(profiles: Profiles, columns: Sequence[str]) -> list[tuple[float, float]]:
    parts: dict[str, list[tuple[int, Moments]]] = {name_key(name): [] for name in columns}
    for profile in profiles.values():
        for name, moments in zip(profile.columns, profile.moments, strict=True):
            parts[name_key(name)].append((profile.rows, moments))
    return [pool(column) for column in parts.values()]


def pool_target(profiles: Profiles) -> tuple[float, float]:
    parts = []
    for peer, profile in profiles.items():
        if profile.target is None:
            raise DataError(f"peer {peer!r}: {profile.first_text} is not a number to regress on")
        parts.append((profile.rows, profile.target))
    return pool(parts)


def pool_classes(profiles: Profiles) -> tuple[Class, ...]:
    """The union, numbers first and in order, each spelt as by the first peer that has it."""
    for peer, profile in profiles.items():
        if not profile.classes:
            raise DataError(
                f"peer {peer!r}: column {quoted(profile.label)} has too many distinct numbers "
                "for classes; use --task regression"
            )
    counts: Counter[Key] = Counter()
    spellings: dict[Key, str] = {}
    for profile in profiles.values():
        for each in profile.classes:
            counts[each.key] += each.count
            spellings.setdefault(each.key, each.spelling)
    if not 2 <= len(counts) <= MAX_CLASSES:
        label = next(iter(profiles.values())).label
        raise DataError(
            f"classification needs 2 to {MAX_CLASSES} classes, but over all peers column "
            f"{quoted(label)} has {len(counts)}, starting with {quoted(min(spellings.values()))}"
        )
    keys = sorted(counts, key=key_order)
    _warn_of_twins([key for key in keys if isinstance(key, str)])
    return tuple(Class(key=key, spelling=spellings[key], count=counts[key]) for key in keys)


def _warn_of_twins(words: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for word in words:
        if (twin := seen.setdefault(word.casefold().rstrip("."), word)) != word:
            log.warning("the labels %r and %r look alike, but are two classes", twin, word)
            return


def infer_task(profiles: Profiles) -> Task:
    keys = {each.key for profile in profiles.values() for each in profile.classes}
    rows = sum(profile.rows for profile in profiles.values())
    listed = all(profile.classes for profile in profiles.values())
    for peer, profile in profiles.items():
        if profile.first_text:
            if not listed or _doubtful(keys, rows):
                raise DataError(
                    f"peer {peer!r}: {profile.first_text} is not a number, yet the labels don't "
                    "look like classes; correct it, choose another --label, or if they are "
                    "classes use --task classification"
                )
            return "classification"
    if not listed or len(keys) > FEW_CLASSES or not all(map(is_whole, keys)):
        return "regression"
    counted = keys in (set(range(len(keys))), set(range(1, len(keys) + 1)))
    return "classification" if counted or len(keys) <= max(2, rows / 2) else "regression"


def _doubtful(keys: set[Key], rows: int) -> bool:
    """Whether labels with text among them are more likely spoilt quantities, or identifiers."""
    words = [key for key in keys if isinstance(key, str)]
    numbers = [key for key in keys if isinstance(key, float)]
    amounts = len(numbers) + sum(_AMOUNT.fullmatch(word) is not None for word in words)
    return (
        amounts > FEW_CLASSES
        or len(keys) > max(FEW_CLASSES, rows / 2)
        or (len(numbers) > len(words) and not all(map(is_whole, numbers)))
        or (bool(numbers) and all(word.lower() in _PLACEHOLDERS for word in words))
    )
