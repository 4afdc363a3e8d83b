"""`--oomdoc-gpu`: hands the marked tests to a second pytest, which is guarded and on a virtual card.

This process stays as it was, so the other tests, and the reports that pytest writes, are real.
"""

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from oomdoc.engines.choose import VIRTUAL, Choice, choose
from oomdoc.engines.launch import Launch
from oomdoc.integrations.pytest_child import CHANNEL_VARIABLE, Order
from oomdoc.integrations.pytest_marker import CHILD_PLUGIN, MARKER, marked
from oomdoc.record.options import Options
from oomdoc.system.errors import OomdocError
from oomdoc.system.processes import kill_tree
from oomdoc.system.signals import signal_name

_EXIT_SECONDS = 20  # for the second pytest to end by itself before it is killed. A judgement
_LOG_CHARACTERS = 3000  # of its last output, shown if it dies. A judgement: room for a traceback


class VirtualCard:
    """The pytest plugin that runs each marked test in a `_Child`, and logs its reports as if it had run here.

    pytest_plugin.py registers one when `--oomdoc-gpu` is given. The child starts with the first marked test and is
    closed at the end of the session. One that fails to run a test is closed at once, and the next test starts another.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._child: _Child | None = None
        self._notes: list[str] = []
        name = config.getoption("oomdoc_gpu")
        if not name.strip() or name.strip().lower().startswith("cuda"):
            raise pytest.UsageError("--oomdoc-gpu takes a card's name, such as 'RTX 3090'. On a real GPU, drop it.")
        try:
            self._choice = choose(Options(gpu=name, engine=VIRTUAL.name))
        except OomdocError as error:
            raise pytest.UsageError(f"--oomdoc-gpu: {error}") from None

    def pytest_report_header(self) -> str:
        assert self._choice.card
        return f"oomdoc: tests marked {MARKER} run on a virtual {self._choice.card.name}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not item.get_closest_marker(MARKER):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports: list[pytest.TestReport] = []
        call = pytest.CallInfo.from_call(lambda: reports.extend(self._run(item)), "call", reraise=KeyboardInterrupt)
        if call.excinfo:
            self._close(at_once=True)
            reports = [pytest.TestReport.from_item_and_call(item, call)]
        # The last test that ran here kept its module's fixtures for this one.
        tidying = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(nextitem), "teardown")
        if tidying.excinfo or call.excinfo:
            reports = [report for report in reports if report.when != "teardown"]
            reports.append(pytest.TestReport.from_item_and_call(item, tidying))
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for note in dict.fromkeys(self._notes):
            terminalreporter.write_line(f"oomdoc: {note.replace('--allow-network', '--oomdoc-allow-network')}")

    def _run(self, item: pytest.Item) -> list[pytest.TestReport]:
        self._child = self._child or _Child(item.session, self._choice)
        hook = self._config.hook.pytest_report_from_serializable
        return [hook(config=self._config, data=report) for report in self._child.run(item.nodeid)]

    def _close(self, at_once: bool = False) -> None:
        if child := self._child:
            self._child = None
            self._notes += child.close(at_once)


class _Child:
    """The second pytest's process, which gets this run's own arguments.

    `VirtualCard` makes it, calls `run` for each marked test, and then `close`. One serves them all, so that torch is
    imported once.
    """

    def __init__(self, session: pytest.Session, choice: Choice) -> None:
        self._cleanup = contextlib.ExitStack()
        scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="oomdoc-pytest-")))
        options = Options(allow_network=session.config.getoption("oomdoc_allow_network"))
        self._launch = Launch(choice.engine, scratch, options)
        self._log_path = scratch / "output"
        self._cleanup.callback(self._launch.close, keep_output=False)
        self._channel, theirs = multiprocessing.Pipe()
        start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import pytest; sys.exit(pytest.main())"
        invocation = session.config.invocation_params
        with theirs, self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, "-p", CHILD_PLUGIN, *invocation.args],
                cwd=invocation.dir,
                env={**self._launch.environment, CHANNEL_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._channel.send(Order(choice, {item.nodeid: item.path for item in marked(session)}))

    def run(self, nodeid: str) -> list[dict[str, object]]:
        """Run one test, and return its serialised reports."""
        with contextlib.suppress(EOFError, OSError):
            self._channel.send(nodeid)
            answer = self._channel.recv()
            if isinstance(answer, str):
                pytest.fail(answer, pytrace=False)
            return answer
        self._end(_EXIT_SECONDS)
        status = self._process.returncode
        how = f"was killed by {signal_name(-status)}" if status < 0 else f"ended with status {status}"
        output = self._log_path.read_text("utf-8", errors="replace")[-_LOG_CHARACTERS:]
        pytest.fail(f"The process on the virtual GPU {how}. Its last output:\n{output}", pytrace=False)

    def close(self, at_once: bool) -> list[str]:
        """End the process, and return notes on what the guard prevented."""
        with self._cleanup:
            self._channel.close()
            self._end(0 if at_once else _EXIT_SECONDS)
            assert self._launch.guard
            return self._launch.guard.prevented().notes()

    def _end(self, patience_seconds: float) -> None:
        try:
            self._process.wait(patience_seconds)
        except subprocess.TimeoutExpired:
            kill_tree(self._process)
            self._process.wait()
