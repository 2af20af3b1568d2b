"""Parsing dates as spreadsheets write them."""

import re
from datetime import UTC, datetime

import numpy as np

DATE = re.compile(r"(\d{4}|\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?(?=$|[ ,T])")
_CLOCK = re.compile(r",? ?(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?", re.IGNORECASE)


def as_seconds(name: str, texts: np.ndarray) -> np.ndarray:
    """Seconds since 1970, and NaN for "". An ambiguous date is an error."""
    distinct = [text for text in dict.fromkeys(texts) if text]
    readings = [[_seconds(text, day_first) for text in distinct] for day_first in (True, False)]
    best = min(readings, key=lambda reading: reading.count(None))
    if None in best:
        raise ValueError(
            f"Column {name!r} has {distinct[best.index(None)][:40]!r}, which is neither a number "
            "nor a date with a four-digit year. Write dates as 2008-02-13."
        )
    for text, first, second in zip(distinct, *readings, strict=True):
        if first != second and None not in readings[0] and None not in readings[1]:
            raise ValueError(
                f"Column {name!r} has {text!r}, where the day or the month may come first. "
                "Write dates as 2008-02-13."
            )
    seconds = dict(zip(distinct, best, strict=True))
    return np.array([seconds.get(text, np.nan) for text in texts])


def _seconds(text: str, day_first: bool) -> float | None:
    try:
        moment = _moment(text, day_first)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _moment(text: str, day_first: bool) -> datetime:
    date = DATE.match(text)
    clock = date and _CLOCK.fullmatch(text[date.end() :] or "0:00")
    if not (date and clock and 4 in (len(date[1]), len(date[4]))):
        return datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
    first, second, third = map(int, date.group(1, 3, 4))
    if len(date[1]) == 4:
        year, month, day = first, second, third
    elif day_first or date[2] == ".":
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    hour, minute, seconds = (int(each or 0) for each in clock.group(1, 2, 3))
    if clock[4]:
        hour = hour % 12 + 12 * (clock[4].lower() == "pm")
    return datetime(year, month, day, hour, minute, seconds)
