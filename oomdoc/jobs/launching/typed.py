"""The command as the user typed it: whether oomdoc can run it in a Python of its own, or has to start it."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oomdoc.jobs.command.statements import check_script
from oomdoc.jobs.launching.program import MODULE, SCRIPT, Program, split_python_line
from oomdoc.record.options import Options
from oomdoc.system.errors import UsageError
from oomdoc.system.files import decode

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
SLURM_COMMANDS = ("sbatch", "srun")

_PYTHON_SUFFIXES = (".py", ".ipynb")
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_HARMLESS_FLAGS = ("-u", "-B")  # of Python's. They change nothing that oomdoc measures
_HEAD_BYTES = 512  # of a file: room for its #! line
EXECUTABLE_MARKS = (b"\x7fELF", b"MZ", b"\xcf\xfa\xed\xfe")  # of Linux, Windows and macOS


@dataclass(frozen=True)
class Command:
    """A typed command, taken apart."""

    words: tuple[str, ...]  # to start it with
    variables: dict[str, str] = field(default_factory=dict)  # that were set in front of it
    program: Program | None = None  # if the command is no more than oomdoc's own Python, running this

    @property
    def name(self) -> str:
        return shlex.join(self.words[:2])


def typed_words(options: Options) -> tuple[str, ...]:
    return (options.target, *options.script_arguments)


def read_command(words: Sequence[str], is_module: bool = False) -> Command:
    """Take a command apart. Raises `UsageError` if it names nothing that can be run."""
    if is_module:
        return _in_own_python(Program(MODULE, words[0], tuple(words[1:])), {})
    variables, (first, *arguments) = split_variables(words)
    if _PYTHON.fullmatch(os.path.basename(first)):
        return _python_command(first, arguments, variables)
    if first in SLURM_COMMANDS:  # which have stand-ins, and so need not be installed
        return Command((first, *arguments), variables)
    is_python_file = first.lower().endswith(_PYTHON_SUFFIXES)
    path = first if os.path.isfile(first) else find_program(first)
    if not path and (is_python_file or os.path.dirname(first) or os.path.isdir(first)):
        check_script(first)  # which says what is wrong with the path
    if not path:
        hint = " Leave out the quotes round the command." if " " in first else ""
        raise UsageError(f"There is no file {first} here, and no such program on PATH. Check the name.{hint}")
    interpreter = [] if is_python_file else _interpreter_of(path)
    if interpreter is None:
        return Command((os.path.abspath(path), *arguments), variables)
    if not interpreter or _is_own_python(interpreter[-1]):
        return _in_own_python(Program(SCRIPT, path, tuple(arguments)), variables)
    return Command((*interpreter, path, *arguments), variables)


def with_program(words: Sequence[str], is_module: bool = False) -> list[str]:
    """A command as a shell takes it. oomdoc also takes one that is only a script, a notebook or a module.

    Those run in oomdoc's own Python, which is named by its path unless it is the shell's `python`.
    """
    python = "python" if shutil.which("python") and _is_own_python("python") else sys.executable
    if is_module:
        return [python, "-m", *words]
    first = words[0]
    if not os.path.isfile(first) or (os.path.dirname(first) and os.access(first, os.X_OK) and _has_interpreter(first)):
        return list(words)
    if first.lower().endswith(".ipynb"):
        return [python, "-m", "IPython", *words]
    started = read_command(words).words
    return [python, *words] if started[0] == sys.executable else list(started)


def _has_interpreter(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES).startswith((b"#!", *EXECUTABLE_MARKS))


def check_command(command: Command) -> None:
    """Refuse a script that cannot be read, before any process starts."""
    if command.program and command.program.kind == SCRIPT:
        check_script(command.program.target)


def search_path() -> str:
    """PATH, and then the programs beside oomdoc, whose environment may not have been activated."""
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), sysconfig.get_path("scripts")]))


def find_program(name: str) -> str | None:
    return shutil.which(name, path=search_path())


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split off the `NAME=value` in front of a command, with or without `env`."""
    rest = list(words)
    if rest[0] == "env" and len(rest) > 1 and not rest[1].startswith("-"):
        del rest[0]
    variables = {}
    while rest and _ASSIGNMENT.match(rest[0]) and not os.path.exists(rest[0]):
        name, _, value = rest.pop(0).partition("=")
        variables[name] = value
    if not rest:
        raise UsageError(f"{shlex.join(words)} only sets variables. Put the command after them.")
    return variables, rest


def _python_command(python: str, arguments: list[str], variables: dict[str, str]) -> Command:
    flags, program = split_python_line(arguments)
    if not program:
        raise UsageError(f"Name a script after {python}, as in: {python} train.py")
    is_plain = set(flags).issubset(_HARMLESS_FLAGS) and not os.path.isdir(program.target)
    if is_plain and _is_own_python(python):
        return _in_own_python(program, variables)
    if not find_program(python):
        raise UsageError(f"There is no program {python}. Check its path.")
    return Command((python, *arguments), variables)


def _in_own_python(program: Program, variables: dict[str, str]) -> Command:
    flag = [] if program.kind == SCRIPT else ["-m" if program.kind == MODULE else "-c"]
    words = (sys.executable, *flag, program.target, *program.arguments)
    # Python and the system's loader read these as a process starts, so only a new one heeds them.
    needs_new_process = any(name.startswith(("PYTHON", "LD_")) for name in variables)
    return Command(words, variables, None if needs_new_process else program)


def _is_own_python(python: str) -> bool:
    """Whether it is this environment's. All virtual environments link to one Python, so the folder counts too."""
    found = find_program(python)
    if not found:
        return python in ("python", "python3")
    return Path(found).parent.resolve() == Path(sys.executable).parent.resolve() and os.path.samefile(
        found, sys.executable
    )


def _interpreter_of(path: str) -> list[str] | None:
    """The words that run a file: none for plain Python source, and None for a compiled program."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if head.startswith(EXECUTABLE_MARKS):
        return None
    first_line = decode(head).partition("\n")[0]
    if first_line.startswith("#!"):
        return first_line[2:].split()
    return ["bash"] if path.lower().endswith(SHELL_SUFFIXES) else []
