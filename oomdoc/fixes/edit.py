"""A change that a fix suggests: how a trial applies it, and how the user would."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oomdoc.fixes.code import Code
from oomdoc.record.options import Options, as_flags


@dataclass(frozen=True)
class Edit:
    """One variant of a fix, or those of several fixes together."""

    name: str
    title: str
    changes: Mapping[str, Any]  # to the fields of Options
    price: str  # what it costs the user, in words
    code: Code = field(default_factory=Code)
    arguments: tuple[str, ...] = ()  # a script's own, where they apply all of it
    is_own_switch: bool = False  # of a script, which then needs no new lines

    @property
    def flags(self) -> tuple[str, ...]:
        return as_flags(self.changes)

    def applied_to(self, options: Options) -> Options:
        return dataclasses.replace(options, **self.changes)
