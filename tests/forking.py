"""Run many oomdoc commands on the virtual GPU for the price of one import of torch.

Each command runs the real command line, in a fork of a warm process. Only the start of its workers and scripts differs:
they are forks too, not new Pythons.
"""

import contextlib
import functools
import gc
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import types
from pathlib import Path

LIBRARIES = ("torchvision", "lightning", "timm", "transformers.modeling_utils")
_ALWAYS = (
    "torch._dynamo", "oomdoc.cli.commands", "oomdoc.check.check", "oomdoc.reports.terminal", "oomdoc.trials.trial",
    "oomdoc.trials.run.session", "oomdoc.jobs.command.loaded", "oomdoc.jobs.model.loaded",
    "oomdoc.engines.virtual.runtime", "oomdoc.search.commands", "oomdoc.reports.examination", "oomdoc.reports.run",
)  # fmt: skip
_STARTERS = ("oomdoc.trials.client", "oomdoc.trials.run.launch")
# Under this file's own name, its frames would pass for the user's code.
_START = (
    f"exec(compile(open({__file__!r}).read(), '<forking>', 'exec'), {{'__file__': '<forking>', '__name__': 'server'}})"
)
_kept_descriptor = 2  # in a server, the socket to the cuDNN helper that all its commands share


def run_oomdoc(arguments, cwd, env, input="", timeout=300, libraries=()):
    """As `subprocess.run`. The machine has no GPU, unless `env` gives it one."""
    installed = tuple(each for each in libraries if importlib.util.find_spec(each.partition(".")[0]))
    server = _server(installed, has_card="libcuda" in env.get("LD_PRELOAD", ""))
    arguments = ["oomdoc", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "0").write_text(input, encoding="utf-8")
        request = [arguments, str(cwd), {"CUDA_VISIBLE_DEVICES": "", **env}, folder, timeout]
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        printed = [Path(folder, name).read_text("utf-8", errors="replace") for name in "12"]
    return subprocess.CompletedProcess(arguments, status, *printed)


def probe(*arguments, cwd, libraries=()):
    """With `.record`, which is None if it wrote none."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "record.json")
        command = ["probe", "--engine", "virtual", "--json", output, *arguments]
        done = run_oomdoc(command, cwd, {**os.environ, "COLUMNS": "400"}, libraries=libraries)
        done.record = json.loads(output.read_text()) if output.exists() else None
    return done


@functools.cache
def _server(libraries, has_card):
    from oomdoc.engines.virtual import build

    settings = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8"}
    return subprocess.Popen(
        [sys.executable, "-c", _START, "card" if has_card else "no card", *libraries],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | build.environment() | settings,
    )


def _start(command, env, **options):
    return (
        _Fork(command, env, **options)
        if "libcuda" in env.get("LD_PRELOAD", "")
        else subprocess.Popen(command, env=env, **options)
    )


class _Fork:
    """As much of Popen as oomdoc uses."""

    def __init__(self, command, env, stdin=None, stdout=None, stderr=None, start_new_session=False):
        theirs, ours = {}, [None] * 3
        for descriptor, stream in enumerate((stdin, stdout, stderr)):
            if stream == subprocess.PIPE:
                reader, writer = os.pipe()
                theirs[descriptor] = writer if descriptor else reader
                ours[descriptor] = os.fdopen(reader, "rb") if descriptor else os.fdopen(writer, "wb")
            elif stream:
                theirs[descriptor] = os.dup(stream.fileno())
        self.pid, self._status = os.fork(), None
        if not self.pid:
            _exit_after(lambda: _become(command, env, theirs, start_new_session))
        for end in theirs.values():
            os.close(end)
        self.stdin, self.stdout, self.stderr = ours

    @property
    def returncode(self):
        return self._status

    def poll(self):
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        except ChildProcessError:  # it has been waited for
            self._status = 1 if self._status is None else self._status
        return self._status

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired("fork", timeout)
            time.sleep(0.005)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(command, env, descriptors, start_new_session):
    from oomdoc.guard.inside import restart_in_fork

    if start_new_session:
        os.setsid()
    for descriptor, end in descriptors.items():
        os.dup2(end, descriptor)
    os.closerange(3, _kept_descriptor)
    os.closerange(_kept_descriptor + 1, 1024)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _enter(env)
    restart_in_fork()
    _, _, code, *arguments = command
    sys.argv = ["-c", *arguments]
    exec(code, {})


def _enter(env):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None


def _exit_after(function):
    status = 0
    try:
        function()
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 70
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _run_command(arguments, cwd, env, folder, timeout):
    from oomdoc import cli
    from oomdoc.engines.virtual import build

    signal.alarm(timeout)
    os.chdir(cwd)
    _enter(env)
    build.library_folder.cache_clear()
    for descriptor in range(3):
        os.dup2(os.open(Path(folder, str(descriptor)), os.O_RDWR | os.O_CREAT), descriptor)
    for name in _STARTERS:
        importlib.import_module(name).subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": _start})
    sys.argv = arguments
    cli.main()


def _warm_up():
    """Do once what would otherwise take a fifth of each command's time."""
    from oomdoc.system import frames

    with contextlib.suppress(ImportError):  # a recent typer imports this when it first parses a flag
        importlib.import_module("typer._adapters")
    for module in list(sys.modules.values()):
        if isinstance(filename := getattr(module, "__dict__", {}).get("__file__"), str):
            frames.origin_of(filename)


def _prepare_virtual_engine():
    """Wrap the kernels and start cuDNN's helper once, where each worker would. Not for a stand-in for a real card."""
    global _kept_descriptor
    from oomdoc.engines.virtual import runtime, values

    values.install()
    _kept_descriptor = os.dup(0)  # the lowest free number, which the helper's socket will take
    os.close(_kept_descriptor)
    runtime.start_cudnn_helper()
    values.install = runtime.start_cudnn_helper = lambda: None


def _serve(machine, *libraries):
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path[:] = filter(None, sys.path)
    gc.disable()
    for name in (*_ALWAYS, *_STARTERS, *libraries):
        importlib.import_module(name)
    if machine == "no card":
        _prepare_virtual_engine()
    _warm_up()
    gc.freeze()
    gc.enable()
    for line in requests:
        if not (pid := os.fork()):
            _exit_after(functools.partial(_run_command, *json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies, flush=True)
    os._exit(0)


if __name__ == "server":
    _serve(*sys.argv[1:])
