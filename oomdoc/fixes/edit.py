"""A change that a fix suggests."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from oomdoc.editing.rewrites import Rewrite
from oomdoc.fixes.code import Code
from oomdoc.jobs.settings.switches import Switch
from oomdoc.record.options import as_flags

FREE = "free"  # a price


@dataclass(frozen=True)
class Edit:
    """One variant of a fix, or those of several fixes together.

    A model's is made by `changes`, and has `code` to paste. A script's is made by `settings` and `rewrites`, from which
    both its trial and its printed command and patch come.
    """

    name: str
    title: str
    price: str  # what it costs the user, in words
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the fields of Options
    code: Code = field(default_factory=Code)
    settings: tuple[tuple[Switch, Any], ...] = ()  # the job's own switches, with their new values
    rewrites: tuple[Rewrite, ...] = ()
    same_results: bool = False  # up to rounding

    @property
    def flags(self) -> tuple[str, ...]:
        return as_flags(self.changes)

    def by_settings(self, *settings: tuple[Switch, Any]) -> "Edit":
        return dataclasses.replace(self, settings=(*self.settings, *settings))

    def by_rewrites(self, rewrites: Iterable[Rewrite]) -> "Edit":
        return dataclasses.replace(self, rewrites=(*self.rewrites, *rewrites))

    def differing(self, *differences: str) -> "Edit":
        """The edit with these ways in which it changes the results added to its price."""
        if not differences:
            return self
        price = "; ".join([*([] if self.price == FREE else [self.price]), *differences])
        return dataclasses.replace(self, price=price, same_results=False)
