"""While a user's file runs: it cannot train, its command line cannot fail, and it downloads no weights."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from oomdoc.compat import patches


class TrainingStarted(BaseException):
    """Raised in place of a backward pass. It is no Exception, so a script's own `except` lets it through."""


@dataclass
class Flags:
    """A script's own argparse flags, which --arg may set.

    The loader in target.py makes one from --arg. `sandbox` fills in `used` and `missing` as the script parses its
    flags.
    """

    given: dict[str, Any]
    used: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)  # required ones, which were left as None


@contextlib.contextmanager
def sandbox(flags: Flags) -> Iterator[None]:
    parse = argparse.ArgumentParser.parse_known_args
    load = nn.Module.load_state_dict

    def stop(*_: Any, **__: Any) -> None:
        raise TrainingStarted

    def parse_leniently(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        flags.missing += [
            action.dest for action in parser._actions if action.required and action.dest not in flags.given
        ]
        for action_or_group in (*parser._actions, *parser._mutually_exclusive_groups):
            vars(action_or_group)["required"] = False
        values, rest = parse(parser, args or [], namespace)
        for name in flags.given.keys() & {action.dest for action in parser._actions}:
            setattr(values, name, flags.given[name])
            flags.used.add(name)
        return values, rest

    def load_unless_empty(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return load(module, state_dict, *args, **kwargs) if state_dict else load(module, {}, strict=False)

    with contextlib.ExitStack() as undo:
        undo.enter_context(patches.BACKWARD.set(stop))
        undo.enter_context(patches.PARSE_ARGUMENTS.set(parse_leniently))
        undo.enter_context(patches.LOAD_STATE.set(load_unless_empty))
        for download in patches.WEIGHT_DOWNLOADS:
            if download.is_imported:
                undo.enter_context(download.set(_no_weights))
        yield


def _no_weights(*_: Any, **__: Any) -> dict[str, Any]:
    """Stand in for a download of weights, whose values make no difference to memory."""
    return {}
