"""Parsers for dates, times of day and durations. They take normalised, lower-case text."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evenband.arrays import Bools, Ints
from evenband.io.cells import as_arrow, is_text

Order = Literal["dmy", "mdy"]

# By default, a two-digit year falls in the hundred years that end with this one.
LAST_YEAR = 2069

_MAX_TEXT_LENGTH = 100
_MONTHS = "january february march april may june july august september october november december"
MONTH_NAMES = _MONTHS.split()
MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(MONTH_NAMES, 1) for length in (3, 4, None)
}
_YEAR, _NAME = r"(?P<year>\d{4}|'?\d\d)", r"(?P<name>[a-z]{3,9})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
# 1.10.12 is more often a version than a date.
_YEAR_LAST = re.compile(r"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_DAYS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
        # pandas writes a week as its first and last days.
        r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)/\d{4}-\d\d-\d\d",
        r"(?P<year>(?:19|20)\d\d)[-/m](?P<month>0[1-9]|1[0-2])",
        r"(?P<month>0[1-9]|1[0-2])/(?P<year>(?:19|20)\d\d)",
        r"(?P<year>(?:19|20)\d\d)[ -]?q(?P<quarter>[1-4])",
        r"q(?P<quarter>[1-4])[ -](?P<year>(?:19|20)\d\d)",
        rf"{_DAY}[ /-]?{_NAME},?[ /-]?{_YEAR}",
        rf"{_NAME}[ -]{_DAY},?[ -]{_YEAR}",
        rf"(?P<year>\d{{4}})[ -]{_NAME}(?:[ -]{_DAY})?",
        rf"{_NAME}[ -](?P<year>\d{{4}})",
    )
]
_ISO = re.compile(r"\d{4}-\d\d-\d\d|(?:19|20)\d\d(?:\d{4}(?:t|$)|-w\d\d)")
_COMPACT = re.compile(r"^((?:19|20)\d{6})[t _-]?(\d\d)(\d\d)(\d\d)?(?!\d)")
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?: ?([ap])\.?m\b\.?)?"
_DATE_TIME = re.compile(rf"(.*?)(?:,? at |,? |(?<=\d)[t_]){_CLOCK} ?(.*?)( \d{{4}})?")
_DAY_AND_CLOCK = (
    r"^(?P<day>[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{2,4}) (?P<hour>[01]?[0-9]|2[0-3]):"
    r"(?P<minute>[0-5][0-9])(?::(?P<second>[0-5][0-9]))?(?: (?P<half>[AP])M)?$"
)
_OFFSET = re.compile(r"(?:utc|gmt)? ?([+-])(\d\d?):?(\d\d)?(?: [a-z]{3,4}| ?[(\[].*)?")
_ZONE_HOURS = {
    **{"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2},
    **{"mez": 1, "mesz": 2, "eet": 2, "eest": 3, "msk": 3, "hkt": 8, "sgt": 8, "jst": 9, "kst": 9},
    **{"aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13, "hst": -10, "akst": -9, "akdt": -8},
    **{"pst": -8, "pdt": -7, "mst": -7, "mdt": -6, "cst": -6, "cdt": -5, "est": -5, "edt": -4},
}
_SUMMER_TIME_ZONES = (
    "America/New_York America/Chicago America/Denver America/Los_Angeles America/Anchorage "
    "America/Halifax America/Santiago Europe/London Europe/Paris Europe/Athens Australia/Sydney "
    "Australia/Adelaide Pacific/Auckland America/St_Johns Atlantic/Azores Asia/Jerusalem "
    "Africa/Cairo America/Sao_Paulo America/Mexico_City"
)

_SECONDS_IN = {
    "y yr yrs year years": 31_557_600.0,
    "mo mos month months": 2_629_800.0,
    "w wk wks week weeks": 604_800.0,
    "d day days": 86_400.0,
    "h hr hrs hour hours": 3600.0,
    "m min mins minute minutes": 60.0,
    "s sec secs second seconds": 1.0,
    "ms": 0.001,
}
_UNITS = {unit: seconds for units, seconds in _SECONDS_IN.items() for unit in units.split()}
_AMOUNT = re.compile(r"(-?\d+(?:[.,]\d{1,2}|\.\d+)?) ?([a-z]+)\.?,? ?(?:and )?")
_ELAPSED = re.compile(r"([+-]?)(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_TIME_OF_DAY = re.compile(r"(\d\d?)(?:[:.]([0-5]\d)(?::([0-5]\d))?)? ?([ap])\.?m\.?")


def parse_datetime(text: str, order: Order, last_year: int) -> datetime | None:
    """Return the time that the text states, with its zone if it has one, or None.

    A year of two digits falls in the hundred years that end with `last_year`.

    >>> parse_datetime("14/03/65 9:30 pm", "dmy", 2037)
    datetime.datetime(1965, 3, 14, 21, 30)
    """
    if len(text) > _MAX_TEXT_LENGTH:
        return None
    if _ISO.match(text) and "/" not in text:
        try:
            return datetime.fromisoformat(text.upper())
        except ValueError:
            pass
    text = _COMPACT.sub(lambda m: f"{m[1]} {m[2]}:{m[3]}:{m[4] or '00'}", text)
    if not (match := _DATE_TIME.fullmatch(text)):
        return _parse_day(text, order, last_year)
    day, hour, minute, second, meridiem, zone, year = match.groups("")
    if not year and re.fullmatch(r"\d{4}", zone):
        zone, year = "", f" {zone}"
    midnight, clock = (
        _parse_day(day + year, order, last_year),
        _parse_clock(hour, minute, second, meridiem),
    )
    if midnight is None or clock is None or (zone and _parse_zone(zone) is None):
        return None
    if midnight.date() == date.max:
        clock = min(clock, 86_399)
    return (midnight + timedelta(seconds=clock)).replace(tzinfo=_parse_zone(zone) if zone else None)


def parse_vectorised(
    cells: "pd.Series[Any]",
    zone: str | None,
    requires_naive: bool,
    daylight_zones: Sequence[str] = (),
) -> NDArray[np.datetime64] | None:
    """Return the times of a column that is typed or all in ISO form, in one step, or None."""
    if cells.dtype == object and pd.api.types.infer_dtype(cells) in ("date", "datetime"):
        # It fails if they have different zones.
        with suppress(ValueError):
            cells = pd.to_datetime(cells)
    times = pa.array(cells) if cells.dtype.kind == "M" else _parse_iso_times(cells, zone)
    if times is None:
        return None
    if getattr(times.type, "tz", None) is None:
        return np.asarray(times.cast(pa.timestamp("us"), safe=False))
    if requires_naive or (daylight_zones and not _all_have_offset(cells, zone)):
        return None
    times = times.cast(pa.timestamp("us", zone or times.type.tz), safe=False).to_pandas()
    # The first and last years are placeholders, which `parse_datetime` leaves in their own zone.
    if times.dt.tz_convert(None).dt.year.isin([0, 1, 9999, 10_000]).any():
        return None
    return np.asarray(times.dt.tz_localize(None), "datetime64[us]")


def _all_have_offset(cells: "pd.Series[Any]", offset: str | None) -> bool:
    suffixes = (offset, "Z") if offset == "+00:00" else (str(offset),)
    return is_text(cells) and bool(cells.dropna().str.endswith(suffixes).all())


def _parse_iso_times(cells: "pd.Series[Any]", zone: str | None) -> Any:
    if len(cells) < 2 or not is_text(cells):
        return None
    text = as_arrow(cells)
    text = pc.if_else(pc.equal(text, ""), None, text)
    has_zone = zone and pc.any(pc.match_substring_regex(text[:50], ":.*[-+Z]")).as_py()
    stamp = pa.timestamp("us", "UTC" if has_zone else None)
    try:
        # A cast that fails is slow, so a few cells are tried first.
        text[:10].cast(stamp)
        return text.cast(stamp)
    except pa.ArrowInvalid:
        return None


def split_clocks(text: Any) -> tuple[Any, Ints, Bools]:
    """Split the Arrow strings that are a numeric date and a simple time. This is a fast path.

    Return those days, their times in seconds since midnight, and a mask of those cells.
    """
    if not pc.any(pc.match_substring(text, ":")).as_py():
        return text[:0], np.zeros(0, int), np.zeros(len(text), bool)
    parts = pc.extract_regex(text, _DAY_AND_CLOCK)
    has_clock = np.asarray(parts.is_valid())
    parts = parts.drop_null()
    hour, minute, second = (
        np.asarray(pc.utf8_lpad(pc.struct_field(parts, name), 1, "0").cast(pa.int64()))
        for name in ("hour", "minute", "second")
    )
    meridiem = pc.struct_field(parts, "half")
    hour = np.where(
        pc.equal(meridiem, ""), hour, hour % 12 + 12 * np.asarray(pc.equal(meridiem, "P"))
    )
    return pc.struct_field(parts, "day"), 3600 * hour + 60 * minute + second, has_clock


def parse_any_order(text: str) -> datetime | None:
    """Return the time that the text states in any order of day and month, or None."""
    return parse_datetime(text, min(find_possible_orders(text), default="dmy"), LAST_YEAR)


@lru_cache(maxsize=2**14)
def _parse_day(text: str, order: Order, last_year: int) -> datetime | None:
    text = _WEEKDAY.sub("", text)
    if match := _YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[3]) if order == "dmy" else (match[3], match[1])
        parts = {"day": day, "month": month, "year": match[4]}
    elif match := next(filter(None, (pattern.fullmatch(text) for pattern in _DAYS)), None):
        parts = match.groupdict("")
    else:
        return None
    if "name" in parts:
        number = MONTH_NUMBERS.get(parts["name"], 0)
    else:
        number = 3 * int(parts["quarter"]) - 2 if "quarter" in parts else int(parts["month"])
    year = int(digits := parts["year"].lstrip("'"))
    if len(digits) == 2:
        year = last_year - (last_year - year) % 100
    try:
        return datetime(year, number, int(parts.get("day") or 1))
    except ValueError:
        return None


def _parse_clock(hour: str, minute: str, second: str, meridiem: str) -> float | None:
    """Return the seconds since midnight. `meridiem` is "a", "p" or empty."""
    hours, seconds = int(hour), float(second.replace(",", ".") or 0)
    if hours > 24 or int(minute or 0) > 59 or seconds >= 61:
        return None
    if meridiem:
        hours = hours % 12 + (12 if meridiem == "p" else 0)
    return 3600 * hours + 60 * int(minute or 0) + seconds


@lru_cache(maxsize=2**10)
def _parse_zone(text: str) -> tzinfo | None:
    if text in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[text]))
    if match := _OFFSET.fullmatch(text):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        if offset > timedelta(hours=18):
            return None
        return timezone(-offset if match[1] == "-" else offset)
    return ZoneInfo(_get_zone_names()[text]) if "/" in text and text in _get_zone_names() else None


@cache
def _get_zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


@cache
def get_zone(name: str) -> tzinfo | None:
    """Return the zone with a name such as Europe/Paris or +09:00."""
    return pd.Timestamp(0, tz=name).tzinfo


def infer_zone(times: Sequence[datetime]) -> str | None:
    """Return the name of a zone that has these times' offsets, or else the commonest offset."""
    zoned = [time for time in times if time.tzinfo is not None and 1 < time.year < 9999]
    offsets = Counter(time.strftime("%z") for time in zoned)
    if not offsets:
        return None
    if len(offsets) > 1 and (names := find_daylight_zones(zoned)):
        return names[0]
    offset = offsets.most_common(1)[0][0]
    return f"{offset[:3]}:{offset[3:5]}"


def find_daylight_zones(times: Sequence[datetime]) -> list[str]:
    """Return the zones with daylight saving in which all these times have their written offset."""
    zoned = [time for time in times if time.tzinfo is not None and 1 < time.year < 9999]
    names = _SUMMER_TIME_ZONES.split() if zoned else []
    return [name for name in names if all(_is_local(time, name) for time in zoned)]


def convert_to_local(time: datetime, zone: str | None, daylight_zones: Sequence[str]) -> datetime:
    """Return the naive local time in `zone`. A time local to one of `daylight_zones` is retained.

    A history that ends before the clocks change shows one offset, which is then its `zone`.
    """
    is_convertible = time.tzinfo is not None and zone is not None and 1 < time.year < 9999
    if is_convertible and not any(_is_local(time, name) for name in daylight_zones):
        time = time.astimezone(get_zone(zone))
    return time.replace(tzinfo=None)


def _is_local(time: datetime, zone: str) -> bool:
    return time.astimezone(ZoneInfo(zone)).utcoffset() == time.utcoffset()


def find_possible_orders(text: str) -> set[Order]:
    """Return the orders that a cell such as 03/04/2024 may be in. It is empty if none matters."""
    match = _YEAR_LAST.match(_WEEKDAY.sub("", text[:_MAX_TEXT_LENGTH]))
    if not match or int(match[1]) == int(match[3]):
        return set()
    # Locales that separate with dots put the day first.
    if int(match[1]) > 12 or (match[2] == "." and int(match[3]) <= 12):
        return {"dmy"}
    return {"mdy"} if int(match[3]) > 12 else {"dmy", "mdy"}


def infer_order(cells: Iterable[str]) -> Order | None:
    """Return the order of most of the first cells that can be read in only one."""
    votes: Counter[Order] = Counter()
    for orders in map(find_possible_orders, cells):
        if len(orders) == 1:
            votes.update(orders)
            if votes.total() == 100:
                break
    return votes.most_common(1)[0][0] if votes else None


def convert_number(number: float) -> datetime | None:
    """Return the time that a number stands for: a sheet's serial day, YYYYMMDD or JSON's epoch."""
    if 1e4 <= number < 1e5:
        return datetime(1899, 12, 30) + timedelta(milliseconds=round(number * 86_400_000))
    if 1.9e7 <= number < 2.1e7 or 1.9e13 <= number < 2.1e13:
        return parse_datetime(str(int(number)), "dmy", 0) if number == int(number) else None
    if 1e10 <= abs(number) < 1e13:
        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=number)
    return None


def parse_duration(text: str) -> float | None:
    """Return a duration in seconds, or a time of day in seconds since midnight, or None.

    >>> [parse_duration(text) for text in ("2h 50m", "02:50", "pt2h50m", "2:50 am")]
    [10200.0, 10200.0, 10200.0, 10200.0]
    """
    if len(text) > _MAX_TEXT_LENGTH:
        return None
    if text == "0":
        return 0.0
    if match := _TIME_OF_DAY.fullmatch(text):
        return _parse_clock(*match.groups(""))
    if match := re.fullmatch(r"p(-?[\d.ymwd]*)(?:t([\d.hms]+))?", text):
        text = match[1].replace("m", "mo") + (match[2] or "")
    # In 2h50 the minutes are understood, and in 2y 6m they are months.
    text = re.sub(r"(\dh)(\d\d)$", r"\1\2m", text)
    text = re.sub(r"(\dy(?:rs?)? ?\d+ ?m)\b", r"\1o", text)
    total, start = 0.0, 0
    while (match := _AMOUNT.match(text, start)) and match[2] in _UNITS:
        total += float(match[1].replace(",", ".")) * _UNITS[match[2]]
        start = match.end()
    if match := _ELAPSED.fullmatch(text, start):
        sign, hours, minutes, rest = match.groups("0")
        elapsed = 3600 * int(hours) + 60 * int(minutes) + float(rest.replace(",", "."))
        return total - elapsed if sign == "-" else total + elapsed
    return total if 0 < start == len(text) else None
