"""How much a job may grow, and how much it may take at all."""

import re
from dataclasses import dataclass

from oomdoc.system.errors import UsageError
from oomdoc.system.units import format_bytes, parse_bytes

_PERCENT = re.compile(r"(\d{1,4}(?:\.\d*)?|\.\d+)\s*%|0", re.ASCII)


@dataclass(frozen=True)
class Limits:
    tolerance_percent: float = 2.0  # a judgement; benchmarks/check_edits.py shows which regressions it catches
    tolerance_bytes: int | None = None  # replaces the percentage
    budget_bytes: int | None = None

    def allowed_growth_bytes(self, baseline_bytes: int) -> int:
        if self.tolerance_bytes is not None:
            return self.tolerance_bytes
        return int(baseline_bytes * self.tolerance_percent / 100)

    @property
    def tolerance_text(self) -> str:
        return f"{self.tolerance_percent:g}%" if self.tolerance_bytes is None else format_bytes(self.tolerance_bytes)


def parse_limits(tolerance: str, max_memory: str | None) -> Limits:
    budget_bytes = None if max_memory is None else parse_bytes(max_memory, "--max-memory")
    if budget_bytes == 0:
        raise UsageError("--max-memory must be more than 0. Write it like 6GiB.")
    if percent := _PERCENT.fullmatch(tolerance.strip()):
        return Limits(float(percent[1] or 0), budget_bytes=budget_bytes)
    try:
        return Limits(tolerance_bytes=parse_bytes(tolerance, "--tolerance"), budget_bytes=budget_bytes)
    except UsageError:
        raise UsageError(
            f"--tolerance {tolerance} is neither a percentage nor an amount of memory. Write it like 2% or 50MiB."
        ) from None
