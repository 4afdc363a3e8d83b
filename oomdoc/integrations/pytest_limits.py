"""Measures each marked test on this process's GPU, and fails one that is over its limit."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest
from rich.console import Group

from oomdoc.integrations.pytest_marker import MARKER
from oomdoc.record.schema import Record
from oomdoc.reports import sections, terminal, wording
from oomdoc.system.errors import UsageError
from oomdoc.system.units import MIB, format_bytes, parse_bytes

if TYPE_CHECKING:
    from oomdoc.trials.run.session import WatchedBlock

_NO_GPU = f"{MARKER} needs a GPU. To simulate one: pytest --oomdoc-gpu 'RTX 3090'"
_NOT_TENSORS = ("workspace", "cache", "context")
_POSTMORTEM = ("last_type", "last_value", "last_traceback", "last_exc")
_NOTABLE_FOREIGN_BYTES = MIB  # a judgement: if other tests left less, a failure does not mention it


@dataclasses.dataclass
class _Watched:
    block: "WatchedBlock"
    limit_bytes: int
    foreign_bytes: int  # what other tests and their fixtures hold


class Limits:
    """The pytest plugin that holds marked tests to their limits.

    pytest_plugin.py registers one after collection, if a marked test is to run in this process. It starts a
    `WatchedBlock` before such a test's fixtures are set up, and judges the peak after the test's call. It also notes
    what every fixture allocates, so that a test is charged for those that it uses and for no others.
    """

    def __init__(self) -> None:
        self._watched: _Watched | None = None
        self._fixture_bytes: dict[Any, int] = {}  # what each fixture that is alive put on the card

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        before_bytes = _allocated_bytes()
        value = yield
        self._fixture_bytes[fixturedef] = max(0, _allocated_bytes() - before_bytes)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._fixture_bytes.pop(fixturedef, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        marker = item.get_closest_marker(MARKER)
        if not marker:
            return
        limit_bytes = _limit_of(marker)
        import torch

        if not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=_NO_GPU))
            return
        from oomdoc.trials.run.session import WatchedBlock

        for name in _POSTMORTEM:  # the last failure's traceback holds its tensors
            vars(sys).pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()
        used = getattr(item, "fixturenames", ())
        own_bytes = sum(size for fixture, size in self._fixture_bytes.items() if fixture.argname in used)
        self._watched = _Watched(WatchedBlock(), limit_bytes, foreign_bytes=max(0, _allocated_bytes() - own_bytes))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        watched = self._watched
        self._watched = None
        if not watched:
            return (yield)
        try:
            yield
        except BaseException as error:
            _explain_if_out_of_memory(item, watched.block, error)
            raise
        record = watched.block.finish(None)
        peak_bytes = _tensor_bytes(record) - watched.foreign_bytes
        limit = format_bytes(watched.limit_bytes)
        engine = wording.engine_label(record)
        if peak_bytes <= watched.limit_bytes:
            summary = f"Its tensors peaked at {format_bytes(peak_bytes)} of the {limit} allowed ({engine})."
            item.add_report_section("call", "GPU memory", summary)
            return None
        over = f"{format_bytes(peak_bytes)}, {format_bytes(peak_bytes - watched.limit_bytes)} over the limit of {limit}"
        pytest.fail(f"GPU memory peaked at {over}.\n{_evidence(record, watched.foreign_bytes)}", pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._watched:  # it was skipped, or a fixture failed
            self._watched.block.stop()
            self._watched = None


def _limit_of(marker: pytest.Mark) -> int:
    given = [*marker.args, *marker.kwargs.values()]
    problem = f'{MARKER} takes one amount of memory, such as {MARKER}("2GiB").'
    if len(given) == 1 and isinstance(given[0], str):
        try:
            return parse_bytes(given[0], MARKER)
        except UsageError as error:
            problem = str(error)
    pytest.fail(problem, pytrace=False)


def _allocated_bytes() -> int:
    """What is allocated on the card now, found without importing torch or starting CUDA."""
    torch = sys.modules.get("torch")
    return torch.cuda.memory_allocated() if torch and torch.cuda.is_initialized() else 0


def _tensor_bytes(record: Record) -> int:
    """The peak without libraries' workspaces, which differ between cards.

    It is the larger of two figures, since a long test's peak may be older than the history that the categories cover.
    """
    at_the_peak = sum(category.bytes for category in record.categories if category.name not in _NOT_TENSORS)
    return max(at_the_peak, (record.peak and record.peak.tensor_bytes) or 0)


def _explain_if_out_of_memory(item: pytest.Item, block: "WatchedBlock", error: BaseException) -> None:
    from oomdoc.watcher.failures import out_of_memory_in

    if not out_of_memory_in(error):
        block.stop()
        return
    with contextlib.suppress(RuntimeError):  # the test's own error matters more
        item.add_report_section("call", "GPU memory", terminal.as_text(block.finish(error)))


def _evidence(record: Record, foreign_bytes: int) -> str:
    faults = [finding for finding in record.findings if not finding.caution]
    parts = [
        *(part for fault in faults for part in sections.finding(fault)),
        *sections.lines(record, 5),
        *sections.modules(record, 3),
        *sections.categories(record, verbose=False),
    ]
    left = (
        f", or the {format_bytes(foreign_bytes)} that other tests left"
        if foreign_bytes >= _NOTABLE_FOREIGN_BYTES
        else ""
    )
    engine = wording.engine_label(record)
    parts.append(sections.text(f"This was {engine}. The limit does not count workspace, cache, context{left}."))
    return terminal.plain(Group(*parts))
