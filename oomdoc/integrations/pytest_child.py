"""The plug-in of the second pytest, on the virtual card: it runs the tests that it is asked for."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from oomdoc.engines.choose import Choice
from oomdoc.jobs.command.execution import after_torch_import

CHANNEL_VARIABLE = "OOMDOC_PYTEST_CHANNEL"

# The first pytest chooses the tests, spreads them, stops, and reports.
_OPTIONS_OFF: dict[str, Any] = {
    "numprocesses": 0, "dist": "no", "tx": [], "maxfail": 0, "lf": False, "stepwise": False, "cacheclear": False,
    "usepdb": False, "trace": False, "xmlpath": None, "basetemp": None,
}  # fmt: skip


@dataclass(frozen=True)
class Order:
    choice: Choice
    files: dict[str, Path]  # by test, in the order in which they will probably be asked for


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Take the first pytest's order and arrange for the virtual card, before any conftest.py can import torch."""
    channel = Connection(int(os.environ.pop(CHANNEL_VARIABLE)))
    os.set_inheritable(channel.fileno(), False)
    order: Order = channel.recv()

    def insert_card() -> None:
        order.choice.engine.prepare()
        order.choice.engine.insert(order.choice.card)

    after_torch_import(insert_card)
    early_config.pluginmanager.register(_Server(channel, order, early_config))


class _Server:
    """Replaces pytest's test loop with one that runs a test whenever the first pytest sends its id.

    It is registered as this pytest starts, and limits collection to the order's files. It answers each id with that
    test's reports, or with a text that says why there is no such test, until the channel closes.
    """

    def __init__(self, channel: Connection, order: Order, config: pytest.Config) -> None:
        self._channel = channel
        self._order = order
        self._config = config
        self._files = set(order.files.values())
        self._reports: list[dict[str, Any]] = []
        self._collection_errors: list[str] = []

    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        vars(config.option).update(_OPTIONS_OFF)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if collection_path.is_file() and collection_path not in self._files else None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        expected = [items[nodeid] for nodeid in self._order.files if nodeid in items]
        following = dict(itertools.pairwise(expected))
        with contextlib.suppress(EOFError):  # the first pytest has finished
            while True:
                item = items.get(self._channel.recv())
                self._channel.send(self._run(item, following.get(item)) if item else self._why_missing())
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> list[dict[str, Any]]:
        self._reports = []
        item.session._setupstate.teardown_exact(item)  # with xdist, another test may come than was expected
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return self._reports

    def _why_missing(self) -> str:
        reason = "Its name and parameters must not depend on whether there is a GPU, or on chance."
        return "\n".join(["This test was not collected on the virtual GPU.", *(self._collection_errors or [reason])])
