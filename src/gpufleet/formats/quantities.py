"""Numbers, lengths of time and sizes of memory as people type them. A `ValueError` carries advice."""

import math
import re

from gpufleet.model.units import DAY, GIB, HOUR, MINUTE

_SECONDS_IN = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], MINUTE),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], HOUR),
    **dict.fromkeys(["d", "day", "days"], DAY),
}
_CLOCK = re.compile(r"(?:(\d+)(?:-|\.| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_AMOUNT_AND_UNIT = re.compile(r"(\d[\d.,]*)\s*([a-z]+)[\s,]*")
_GROUP_MARKS = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_LARGEST_BARE_GIB, _SMALLEST_BARE_BYTES = 2**14, 2**26


def parse_number(text: str, decimal_mark: str = "") -> float:
    """Digits may be grouped. Without `decimal_mark`, a text that could be read two ways is refused."""
    text = _GROUP_MARKS.sub("", text)
    if "," in text or decimal_mark == ",":
        mark = decimal_mark_of(text) or decimal_mark
        if not mark:
            raise ValueError("The comma could mark decimals or thousands. Write it as 1234 or 1.234.")
        whole, _, fraction = text.partition(mark)
        if not re.fullmatch(r"[+-]?(\d*|[1-9]\d{0,2}([.,]\d{2,3})*[.,]\d{3})", whole):
            raise ValueError("Write a number.")
        text = f"{re.sub('[.,]', '', whole)}.{fraction}"
    try:
        number = float(text)
    except ValueError:
        raise ValueError("Write a number.") from None
    if not math.isfinite(number):
        raise ValueError("Write a finite number.")
    return number


def decimal_mark_of(text: str) -> str:
    """The decimal mark that this number proves its writer to use, or nothing if it proves none."""
    marks = re.findall("[.,]", text)
    if len(set(marks)) == 2:
        return str(marks[-1])
    if len(marks) > 1:
        return "." if marks[0] == "," else ","
    return str(marks[0]) if marks and not re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text) else ""


def parse_seconds(text: str, decimal_mark: str = "") -> float:
    """Seconds, `[D-]HH:MM:SS`, or amounts with units such as `1h 30m`."""
    text = text.strip().casefold()
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in clock.groups())
        return days * DAY + hours * HOUR + minutes * MINUTE + seconds
    if re.fullmatch(r"\d+:\d\d", text):
        raise ValueError("That could be hours and minutes, or minutes and seconds. Write it as HH:MM:SS.")
    parts = _AMOUNT_AND_UNIT.findall(text)
    if parts and not _AMOUNT_AND_UNIT.sub("", text) and all(unit in _SECONDS_IN for _, unit in parts):
        return sum(parse_number(amount, decimal_mark) * _SECONDS_IN[unit] for amount, unit in parts)
    if re.search("[a-df-z:]", text) and text.lstrip("+-") not in ("inf", "infinity", "nan"):
        raise ValueError("Write seconds, HH:MM:SS, or a time with units such as 1h30m.")
    return parse_number(text, decimal_mark)


def parse_bytes(text: str, decimal_mark: str = "") -> float:
    """`64G`, `64GB` and `64Gi` are all 64 GiB. A bare number is GiB, unless it is so large that it must be bytes."""
    match = re.fullmatch(r"(.*?)\s*(?:([kmgtp])i?b?|(b))?", text.strip().casefold(), re.DOTALL)
    assert match
    try:
        amount = parse_number(match[1], decimal_mark)
    except ValueError:
        raise ValueError("Write a size such as 64Gi or 512Mi.") from None
    if match[2]:
        return amount * float(1024 ** ("kmgtp".index(match[2]) + 1))
    if match[3] or amount >= _SMALLEST_BARE_BYTES:
        return amount
    if amount >= _LARGEST_BARE_GIB:
        raise ValueError(f"A bare number means GiB, which this is too large to be. Add the unit, as in {amount:.0f}Mi.")
    return amount * GIB
