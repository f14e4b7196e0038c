"""Parsers for formatted numbers: 1,234.5 and 1.234,5, $12, 15%, (3), 74 bhp and <0.5."""

import decimal
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenband.arrays import Floats

Decimal = Literal[".", ","]

# In a remainder, this stands where the number was. The remainder of 74 bhp is "[n] bhp".
BARE = "[n]"

_MAX_TEXT_LENGTH, _BATCH_SIZE = 80, 2**16
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_SIGNS = _FULL_WIDTH | str.maketrans("−–’", "--'")
_CURRENCY = re.compile(r" ?[$€£¥₹₽₩₺₪] ?")
_NEGATIVE = re.compile(r"\(([\d.,' %]+)\)|([\d.,' ]*\d)-")
_CELL = re.compile(
    r"(?P<before>\D*?)(?P<sign>(?<!\w)[+-])?"
    r"(?P<digits>\d+(?:[.,']\d+| \d{3}(?!\d))*(?:\.(?![^e]))?|(?<!\w)[.,]\d+)"
    r"(?P<exponent>e[+-]?\d+\b)?(?P<percent> ?%)?(?P<after>.*)"
)
_GROUPED = r"(?:\d+|[1-9]\d{{0,2}}(?:[{0}' ]\d{{2,3}})*[{0}' ]\d{{3}})(?:[{1}]\d*)?|[{1}]\d+"
_VALID: dict[Decimal, re.Pattern[str]] = {
    ".": re.compile(_GROUPED.format(",", ".")),
    ",": re.compile(_GROUPED.format(".", ",")),
}
_FOR_FLOAT = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
# A column shows its mark if this share of the cells that have a mark can be read in only one way.
_MIN_UNAMBIGUOUS_SHARE = 0.02

_EXPONENTS = {
    **dict.fromkeys(["k", "thousand", "tsd"], 3),
    **dict.fromkeys(["lakh", "lakhs", "lac"], 5),
    **dict.fromkeys(["m", "mn", "mil", "mio", "million"], 6),
    **dict.fromkeys(["cr", "crore", "crores"], 7),
    **dict.fromkeys(["b", "bn", "mrd", "billion"], 9),
    **dict.fromkeys(["t", "tn", "trillion"], 12),
}
_MULTIPLIER = re.compile(rf"(?<=\[n\]) ({'|'.join(_EXPONENTS)})\b\.?")
# Multiples of one quantity overlap or nearly do, unlike 10K and 400m, or flats 2 and 1B.
_MAX_INTEGER_RATIO, _MAX_FRACTION_RATIO = 100, 1000
_MIN_UNIT_SHARE = 0.95


def parse_number(text: str) -> tuple[dict[Decimal, float], str]:
    """Return the value of tidy text under each valid decimal mark, and its remainder.

    Text that holds no number has no values, and is its own remainder.

    >>> parse_number("1,234 kg")
    ({'.': 1234.0, ',': 1.234}, '[n] kg')
    """
    if text in _WORDS:
        return {".": _WORDS[text], ",": _WORDS[text]}, BARE
    plain = _CURRENCY.sub("", text if text.isascii() else text.translate(_SIGNS))
    # A spreadsheet's error, such as #DIV/0!, holds no number.
    if len(text) > _MAX_TEXT_LENGTH or text.startswith("#d"):
        return {}, text
    if negative := _NEGATIVE.fullmatch(plain):
        plain = f"-{negative[1] or negative[2]}"
    if not (cell := _CELL.fullmatch(plain)):
        return {}, text
    before, sign, digits, exponent, percent, after = cell.groups("")
    values = {
        mark: float(sign + digits.translate(_FOR_FLOAT[mark]) + exponent) / (100 if percent else 1)
        for mark, pattern in _VALID.items()
        if pattern.fullmatch(digits)
    }
    if not values:
        return {}, text
    return values, f"{before.strip()}{BARE} {after.strip()}".strip()


def apply_multiplier(value: float, remainder: str) -> tuple[float, str]:
    """Return the value scaled by any multiplier in its remainder, and the rest of the remainder.

    >>> apply_multiplier(1.38, "[n] m views")
    (1380000.0, '[n] views')
    """
    if not (match := _MULTIPLIER.search(remainder)):
        return value, remainder
    scaled = decimal.Decimal(repr(float(value))).scaleb(_EXPONENTS[match[1]])
    return float(scaled), remainder[: match.start()] + remainder[match.end() :]


def has_multipliers(values: Iterable[float], remainders: Iterable[str]) -> bool:
    """Return whether the numbers are one quantity at adjacent scales, as 1.38M and 492.58K are."""
    by_remainder: dict[str, list[float]] = defaultdict(list)
    for value, remainder in zip(values, remainders, strict=True):
        if value and math.isfinite(value):
            by_remainder[remainder].append(abs(value))
    units: Counter[str] = Counter()
    by_factor: dict[float, list[float]] = defaultdict(list)
    for remainder, magnitudes in by_remainder.items():
        factor, unit = apply_multiplier(1, remainder)
        units[unit] += len(magnitudes)
        by_factor[factor] += magnitudes
    if len(by_factor) < 2 or max(units.values()) < _MIN_UNIT_SHARE * units.total():
        return False
    # A fraction, as in 1.2M beside 5K, is evidence of an abbreviated number.
    return all(
        large * min(by_factor[large]) / (small * max(by_factor[small]))
        < (_MAX_FRACTION_RATIO if np.mod(by_factor[large], 1).any() else _MAX_INTEGER_RATIO)
        for small, large in pairwise(sorted(by_factor))
    )


def parse_vectorised(text: Any, mark: Decimal | None) -> tuple[Floats, Any]:
    """Return the values of the Arrow strings that are simple numbers, and a mask of the others.

    This is the fast path of `parse_number`. The values of the others, and of empty cells, are NaN.
    """
    values, others = np.empty(len(text)), np.empty(len(text), bool)
    # In blocks, the text is never copied whole.
    for start in range(0, len(text), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        values[rows], others[rows] = _parse_batch(text[rows], mark)
    return values, others


def _parse_batch(text: Any, mark: Decimal | None) -> tuple[Any, Any]:
    if pc.any(pc.match_substring(text[:10], " ")).as_py():
        text = pc.ascii_trim_whitespace(text)
    if pc.any(empty := pc.equal(text, "")).as_py():
        text = pc.if_else(empty, None, text)
    if mark == ".":
        # A cast that fails takes longer than one that works, so a few cells are tried first.
        with suppress(pa.ArrowInvalid):
            text[:10].cast(pa.float64())
            return text.cast(pa.float64()), False

    # Without a decimal mark, only a whole number without separators is simple.
    number, thousands = "[0-9]{1,30}", "." if mark == "," else ","
    if mark is not None:
        whole = f"(?:{number}|[1-9][0-9]{{0,2}}(?:[{thousands} ][0-9]{{3}}){{1,5}})"
        number = f"{whole}(?:[{mark}][0-9]{{1,30}})?"
    pattern = f"^-?[$€£]?{number}(?:[eE][-+]?[0-9]{{1,2}})?(?: ?[$€£%])?$"
    simple = pc.match_substring_regex(text, pattern).fill_null(True)
    text = pc.if_else(simple, text, None)
    divisors = np.where(pc.ends_with(text, "%").fill_null(False), 100, 1)
    for sign in f"{thousands} $€£%":
        if pc.any(pc.match_substring(text, sign)).as_py():
            text = pc.replace_substring(text, sign, "")
    values = pc.replace_substring(text, ",", ".").cast(pa.float64())
    return np.asarray(values) / divisors, pc.invert(simple)


def infer_decimal_mark(cells: Iterable[str]) -> Decimal | None:
    """Return the decimal mark that a column's tidy cells show, if they show one."""
    marked_count, votes = 0, {".": 0, ",": 0}
    for text in cells:
        if "." in text or "," in text:
            values, remainder = parse_number(text)
            if values and remainder.startswith(BARE) and remainder.count(" ") <= 1:
                marked_count += 1
                if len(values) == 1:
                    votes[next(iter(values))] += 1
    mark: Decimal = "." if votes["."] > votes[","] else ","
    margin = abs(votes["."] - votes[","])
    return mark if margin >= max(1, math.ceil(_MIN_UNAMBIGUOUS_SHARE * marked_count)) else None
