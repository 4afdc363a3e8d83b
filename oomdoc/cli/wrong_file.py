"""When a command is given a file that another command takes, tell the user which one to run."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oomdoc.jobs.launching.typed import EXECUTABLE_MARKS, SHELL_SUFFIXES
from oomdoc.jobs.model.loading.targets import LIBRARIES, split_target
from oomdoc.system.errors import UsageError
from oomdoc.system.files import decode
from oomdoc.system.units import MIB

_HEAD_BYTES = MIB  # read to tell a file's kind. A judgement: all of a script, and little of a huge log
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx", ".gguf", ".h5")
_LOG_SUFFIXES = (".log", ".txt", ".out", ".err")
_DEFINES_MODEL = re.compile(r"^\s*class \w+\(.*(Module|Model|Sequential)|\bnn\.[A-Z]|^def build_model\(", re.MULTILINE)
_ERROR_LINE = re.compile(r"^(Traceback \(most|[\w.]+Error: )", re.MULTILINE)
_RUNS_JOB = re.compile(r"\.(backward|fit|generate|cuda)\(|trainer\.train\(|LightningCLI\(|[\"']cuda", re.IGNORECASE)


@dataclass(frozen=True)
class Kind:
    what: str
    advice: str
    commands: tuple[str, ...] = ()  # that take it

    def advice_for(self, given: str) -> str:
        return self.advice.replace("FILE", shlex.quote(given))


_MAKE_IT_FIT = "To make it fit: oomdoc fit FILE"
LOG = Kind("a log", "To explain the error in it: oomdoc explain FILE", ("explain",))
SNAPSHOT = Kind("a memory snapshot", "To read it: oomdoc explain FILE", ("explain",))
RECORD = Kind(
    "an oomdoc record",
    "To show it: oomdoc explain FILE\nTo measure its job again: oomdoc check FILE",
    ("explain", "check"),
)
NOTEBOOK = Kind(
    "a notebook", f"{_MAKE_IT_FIT}\nFor one model in it, call oomdoc.probe(model) in a cell.", ("fit", "run", "explain")
)
SCRIPT = Kind("a script", f"{_MAKE_IT_FIT}\nTo watch it run: oomdoc run FILE", ("fit", "run", "probe"))
MODEL_FILE = Kind("a model with no training loop", "To measure it: oomdoc probe FILE", ("fit", "run", "probe"))
MODEL_NAME = Kind("a model's name, not a script", "To measure it: oomdoc probe FILE", ("probe",))
WEIGHTS = Kind("a file of weights", "Name the Python file that defines the model: oomdoc probe model.py")
SHELL = Kind("a shell script", f"{_MAKE_IT_FIT}\nTo watch it run: oomdoc run FILE", ("fit", "run"))
_PRETRAINED = {"config.json": "hf", "model_index.json": "diffusers"}


def refuse_wrong_file(command: str, given: str) -> None:
    if message := redirection(command, given):
        raise UsageError(message)


def redirection(command: str, given: str) -> str | None:
    """A message that names the right command for this file, or None if `command` may take it."""
    kind = kind_of(given)
    if not kind or command in kind.commands:
        return None
    if command == "check" and kind in (SCRIPT, SHELL, NOTEBOOK, MODEL_FILE, MODEL_NAME):
        recorder = "fit" if kind in (SCRIPT, SHELL, NOTEBOOK) else "probe"
        return (
            f"{given} is {kind.what}, and check takes a baseline.\n"
            f"To record one: oomdoc {recorder} --gpu T4 --json baseline.json {shlex.quote(given)}"
        )
    return f"{given} is {kind.what}.\n{kind.advice_for(given)}"


@contextlib.contextmanager
def reading_for_explain(given: str) -> Iterator[None]:
    """Turn a failure to read a file into advice on the right command.

    `explain` reads nearly anything, so only source is refused unread: it may quote the error that it catches.
    """
    kind = kind_of(given)
    if kind in (SCRIPT, MODEL_FILE):
        refuse_wrong_file("explain", given)
    try:
        yield
    except UsageError as error:
        refuse_wrong_file("explain", given)
        if kind is NOTEBOOK:
            raise UsageError(f"{error}\n{kind.advice_for(given)}") from None
        raise


def hint_for_model(given: str) -> str | None:
    """Suggest `probe` after a script could not be measured, if it looks like a bare model.

    Looks may mislead, which is why the script was run all the same.
    """
    if kind_of(given) is not MODEL_FILE:
        return None
    return f"It seems to hold {MODEL_FILE.what}. {MODEL_FILE.advice_for(given)}"


def kind_of(given: str) -> Kind | None:
    """Tell what kind of thing an argument names, if possible. A pipe is not read, as it would lose what was read."""
    path = Path(given)
    try:
        if path.is_dir():
            return _pretrained(path)
        if not path.is_file():
            where, name = split_target(given)
            is_named = where in LIBRARIES or (where.endswith(".py") and Path(where).is_file())
            return MODEL_NAME if name and is_named else None
        with path.open("rb") as file:
            return _kind_of_file(path, file.read(_HEAD_BYTES))
    except (OSError, ValueError):
        return None


def _kind_of_file(path: Path, start: bytes) -> Kind | None:
    suffix = path.suffix.lower()
    text = decode(start)
    if start.startswith((b"\x80", b"PK")) and b"segments" in start and b"total_size" in start:
        return SNAPSHOT
    if suffix in _WEIGHT_SUFFIXES:
        return _pretrained(path.parent) or WEIGHTS
    if suffix == ".ipynb":
        return NOTEBOOK
    if start.startswith(EXECUTABLE_MARKS):
        return None
    if suffix in SHELL_SUFFIXES or re.match(r"#!.*\b(ba|z)?sh\b", text):
        return SHELL
    if suffix == ".py" and (not _ERROR_LINE.search(text) or _is_python(text)):
        return MODEL_FILE if _DEFINES_MODEL.search(text) and not _RUNS_JOB.search(text) else SCRIPT
    if re.match(r'\s*\{\s*"', text) and re.search(r'"format"\s*:', text) and re.search(r'"versions"\s*:', text):
        return RECORD
    if path.name in _PRETRAINED:
        return _pretrained(path.parent)
    is_like_log = suffix in _LOG_SUFFIXES or re.search("(?i)out of memory|Traceback", text)
    return LOG if is_like_log and not _is_python(text) else None


def _pretrained(folder: Path) -> Kind | None:
    for name, library in _PRETRAINED.items():
        file = folder / name
        is_config = file.is_file() and file.stat().st_size < _HEAD_BYTES
        if is_config and re.search(r'"(model_type|_diffusers_version)"', decode(file.read_bytes())):
            target = shlex.quote(f"{library}:{folder}")
            return Kind("from a pretrained model", f"To measure that: oomdoc probe {target}")
    return None


def _is_python(text: str) -> bool:
    try:
        return any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
