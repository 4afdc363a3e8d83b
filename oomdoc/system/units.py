"""Amounts of memory and input sizes, to and from the way people write them."""

import re
from collections.abc import Sequence

from oomdoc.system.errors import UsageError

Shape = tuple[int, ...]

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
MAX_BYTES = 16 * TIB  # far above any card, so more is taken for a wrong unit
MAX_SIDE = 2**31 - 1  # the largest signed 32-bit number

# A "6GB" card holds 6 GiB, so both spellings are binary.
_BYTES_PER_UNIT = {"b": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b)?|(b))?", re.IGNORECASE | re.ASCII)


def parse_bytes(text: str, flag: str) -> int:
    """`6GiB`, `6gb` or `512M` as bytes. `flag` is named in the error."""
    match = _AMOUNT.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{flag} {text} is not an amount of memory. Write it like 6GiB or 512MiB.")
    unit = match[2] or match[3]
    if not unit:
        raise UsageError(f"{flag} {text} has no unit. Write {match[1]}GiB or {match[1]}MiB.")
    amount = round(float(match[1]) * _BYTES_PER_UNIT[unit.lower()])
    if amount > MAX_BYTES:
        raise UsageError(f"{flag} {text} is past the limit of {format_bytes(MAX_BYTES)}. Check the unit.")
    return amount


def parse_size(text: str) -> tuple[int, ...]:
    """`256`, `512x734` or `96x96x64` as its sides."""
    sides = re.split(r"\s*[x×,]\s*", text.strip().lower())
    if len(sides) > 3 or not all(re.fullmatch(r"[0-9]{1,20}", side) for side in sides):
        raise UsageError(f"--size {text} is not a size. Write it like 256, 512x734 or 96x96x64.")
    return tuple(map(int, sides))


def format_bytes(amount: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(amount) >= unit:
            value = amount / unit
            whole_from = 99.95 if unit >= GIB else 9.95  # what would round to 100.0 or 10.0
            decimals = 1 if abs(value) < whole_from else 0
            return f"{value:.{decimals}f} {name}"
    return f"{amount:.0f} B"


def format_range(low_bytes: int, high_bytes: int) -> str:
    """`7.3 to 8.1 GiB`, or one figure where both read the same."""
    low = format_bytes(low_bytes)
    high = format_bytes(high_bytes)
    if low == high:
        return low
    low_number, low_unit = low.split()
    _, high_unit = high.split()
    return f"{low_number} to {high}" if low_unit == high_unit else f"{low} to {high}"


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    """`1 step`, `1,200 steps`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], count: int = 2) -> str:
    return ", ".join([*names[:count], "…"] if len(names) > count else names)


def format_count(count: int) -> str:
    for unit, name in ((10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:,}"
