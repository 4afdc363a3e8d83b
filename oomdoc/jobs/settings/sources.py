"""All the switches of a job, from what its first trial saw it read. This runs in oomdoc's own process."""

import dataclasses
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from oomdoc.jobs.command.plan import Readings
from oomdoc.jobs.launching.typed import SHELL_SUFFIXES, typed_words
from oomdoc.jobs.settings.in_python import Constant, constants_in
from oomdoc.jobs.settings.in_text import Entry, config_entries, shell_entries
from oomdoc.jobs.settings.reading import CONFIG_SUFFIXES
from oomdoc.jobs.settings.switches import (
    ARGUMENT,
    CONFIG,
    FLAG,
    LITERAL,
    SETTING,
    SHELL,
    VARIABLE,
    Span,
    Switch,
    numbers_in,
    switches_in,
)
from oomdoc.record.options import Options
from oomdoc.system import frames
from oomdoc.system.files import decode, relative_path
from oomdoc.system.frames import Place

_MAX_FILE_BYTES = 256 * 1024  # a judgement: a larger file holds data, such as a vocabulary or labels
_SCRIPT_SUFFIXES = (".py", *SHELL_SUFFIXES)
_IN_A_CACHE = re.compile(r"/\.cache/|/(models|datasets)--[^/]+/")
_PATH_IN_SHELL = re.compile(rf"[\w./-]+(?:{'|'.join(map(re.escape, ('.sh', *CONFIG_SUFFIXES)))})\b")


class Sources:
    """Lists a job's switches. Each list has first those that would overrule the later ones.

    `KnobChooser` makes one from the plan. It takes `near` first, and the other lists only where that is not enough.
    """

    def __init__(self, readings: Readings, seen: Iterable[Switch], options: Options) -> None:
        """`seen` are the flags and the frameworks' settings that the trial met."""
        self._readings = readings
        self._options = options
        self._flags = [switch for switch in seen if switch.kind == FLAG]
        self.settings = [switch for switch in seen if switch.kind == SETTING]
        latest_first = [path for path in reversed(list(readings.files)) if _is_readable(path)]
        self._own_files = [path for path in latest_first if is_users(path) and path not in readings.script]
        self.imported_files = [path for path in self._own_files if path in readings.imported]
        self._libraries_files = [path for path in latest_first if frames.origin_of(path) == frames.LIBRARY]

    @functools.cached_property
    def near(self) -> list[Switch]:
        """Those in the command, its shell scripts, its environment, its config files and its script."""
        given, defaults = self._given_and_default_flags()
        configs = [path for path in self._own_files if path not in self._readings.imported]
        in_files = [switch for path in configs for switch in self._in_file(path)]
        outer = [*self._typed_numbers(), *self._before_the_job()]
        return [*outer, *given, *self._variables(), *in_files, *defaults, *self._in_script()]

    @functools.cached_property
    def imported(self) -> list[Switch]:
        """Those in the user's modules. A large project has hundreds, which take seconds to read."""
        return [switch for path in self.imported_files for switch in self._in_file(path)]

    @functools.cached_property
    def overrides(self) -> list[Switch]:
        """The keys of a library's own config files, as `key=value` arguments, if the command has some of that form."""
        if not any(re.match(r"[A-Za-z][\w.]*=", word) for word in self._readings.arguments):
            return []
        entries = (entry for path in self._libraries_files for entry in config_entries(_text_of(path), path))
        return [self._as_reachable(Switch(FLAG, f"{key}=", value)) for key, value, _ in entries]

    def _given_and_default_flags(self) -> tuple[list[Switch], list[Switch]]:
        arguments = self._readings.arguments
        words = {word.partition("=")[0] for word in arguments}
        known = {alias for flag in self._flags for alias in flag.aliases}
        undeclared = [flag for flag in switches_in(arguments) if flag.spelling.rstrip("=") not in known]
        given = [flag for flag in self._flags if words.intersection(flag.aliases)]
        defaults = [flag for flag in self._flags if not words.intersection(flag.aliases)]
        return list(map(self._as_reachable, [*given, *undeclared])), list(map(self._as_reachable, defaults))

    def _as_reachable(self, flag: Switch) -> Switch:
        """A flag that cannot be typed after the command goes on the line of the shell script that starts the job."""
        if self._readings.passes_arguments:
            return flag
        return dataclasses.replace(flag, is_typed=False, places=self._starting_line)

    @functools.cached_property
    def _starting_line(self) -> tuple[Place, ...]:
        """The line of a shell script that names the job's program, if there is one."""
        name = os.path.basename(self._readings.program_name)
        for path in reversed(self._earlier_files):
            for number, line in enumerate(_text_of(path).split("\n"), 1):
                if name in line.partition("#")[0]:
                    return (_place_of(path, number),)
        return ()

    def _typed_numbers(self) -> Iterator[Switch]:
        """Those that are no flag of the job's own. A bare one is named as a shell would: `$1` follows the script."""
        readings, words = self._readings, typed_words(self._options)
        arriving = {(flag.spelling, flag.value) for flag in switches_in(readings.arguments)}
        script_index = next((index for index, word in enumerate(words) if word.endswith(_SCRIPT_SUFFIXES)), 0)
        for index, spelling, number in numbers_in(words):
            name = spelling or f"${index - script_index}"
            switch = Switch(ARGUMENT, name, number, word_index=index)
            if not readings.is_indirect:
                yield from () if spelling else [switch]
            elif not (readings.passes_arguments and (spelling, number) in arriving):
                yield dataclasses.replace(switch, restarts_command=True, first_statement=0)

    def _before_the_job(self) -> Iterator[Switch]:
        """The numbers in the files that reach the job only through another process."""
        for path in self._earlier_files:
            is_config = path.endswith(CONFIG_SUFFIXES)
            entries = (config_entries if is_config else shell_entries)(_text_of(path), path)
            for switch in _switches_of(CONFIG if is_config else SHELL, entries, 0):
                yield dataclasses.replace(switch, restarts_command=True)

    @functools.cached_property
    def _earlier_files(self) -> list[str]:
        """The shell scripts and configs that the processes before the job were given, and those that they name."""
        readings = self._readings
        paths = [path for path in readings.earlier_files if _is_readable(path)]
        scripts = [path for path in paths if _is_shell_script(path)]
        for script in scripts:
            for word in _PATH_IN_SHELL.findall(_text_of(script)):
                beside = os.path.join(os.path.dirname(script), word.lstrip("/"))  # as after "$(dirname $0)"
                paths += filter(_is_readable, map(os.path.abspath, (word, beside)))
        usable = (path for path in paths if _is_shell_script(path) or path.endswith(CONFIG_SUFFIXES))
        return list(dict.fromkeys(path for path in usable if is_users(path) and path not in readings.files))

    def _variables(self) -> Iterator[Switch]:
        """The numbers in the environment whose names stand in the job's own files."""
        readings = self._readings
        texts = [*readings.script.values(), *map(_text_of, [*self._own_files, *self._earlier_files])]
        for name, value in readings.variables.items():
            if any(re.search(rf"""["'${{:]{re.escape(name)}\b""", text) for text in texts if name in text):
                yield Switch(VARIABLE, name, value, restarts_command=readings.is_indirect, first_statement=0)

    def _in_script(self) -> list[Switch]:
        constants: list[Constant] = []
        statements_before = 0  # in a notebook's earlier cells
        for file, source in self._readings.script.items():
            found = constants_in(source, file)
            constants += (dataclasses.replace(one, statement=statements_before + one.statement) for one in found)
            statements_before += self._readings.statement_counts[file]
        return self._grouped(constants)

    def _in_file(self, path: str) -> list[Switch]:
        statement = self._readings.files[path]
        if not path.endswith(".py"):
            return list(_switches_of(CONFIG, config_entries(_text_of(path), path), statement))
        constants = sorted(constants_in(_text_of(path), path), key=lambda constant: constant.is_in_function)
        return self._grouped(dataclasses.replace(constant, statement=statement) for constant in constants)

    def _grouped(self, constants: Iterable[Constant]) -> list[Switch]:
        """Constants of one name and value count as one, as in two loaders with `batch_size=64`."""
        groups: dict[object, list[Constant]] = defaultdict(list)
        for constant in constants:
            if not constant.call_lines or self._may_be_batch(constant):
                groups[constant.name, constant.value, type(constant.value)].append(constant)
        switches = []
        for group in groups.values():
            first = group[0]
            spans = tuple(sorted({span for constant in group for span in constant.spans}))
            if first.is_variables_default and first.name not in self._readings.variables:
                switches.append(Switch(VARIABLE, first.name, first.value, _places_of(spans), first_statement=0))
            elif not first.is_variables_default:
                name = "batch" if first.call_lines else first.name
                statement = min(constant.statement for constant in group)
                switch = Switch(LITERAL, name, first.value, _places_of(spans), spans, first_statement=statement)
                switches.append(dataclasses.replace(switch, is_bare=bool(first.call_lines)))
        return switches

    def _may_be_batch(self, argument: Constant) -> bool:
        """Whether a bare argument may be the batch: a loader's in value, and in a call that led to that loader."""
        file = argument.spans[0].file
        if not self._readings.loader_lines:
            return file in self._readings.script
        calls = (line for line in self._readings.loader_lines if line.file == file and line.batch == argument.value)
        return any(call.line in argument.call_lines for call in calls)


def _switches_of(kind: str, entries: Iterable[Entry], statement: int) -> Iterator[Switch]:
    for key, value, spans in entries:
        yield Switch(kind, key or "number", value, _places_of(spans), spans, first_statement=statement)


def _places_of(spans: Iterable[Span]) -> tuple[Place, ...]:
    return tuple(dict.fromkeys(_place_of(span.file, span.line) for span in spans))


def _place_of(file: str, line: int) -> Place:
    return Place(relative_path(file, Path.cwd()) if os.path.isabs(file) else file, line)


def _is_readable(path: str) -> bool:
    """Whether it is a small file that is really there. One that the job wrote under the guard is not."""
    return os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _MAX_FILE_BYTES


def is_users(path: str) -> bool:
    """Whether the file is the user's to edit: no installed package's, and no download in a cache."""
    is_in_project = Path(path).is_relative_to(Path.cwd())
    return frames.origin_of(path) == frames.USER and (is_in_project or not _IN_A_CACHE.search(path))


def _is_shell_script(path: str) -> bool:
    return path.endswith(SHELL_SUFFIXES) or bool(re.match(r"#!.*sh\b", _text_of(path)))


def _text_of(path: str) -> str:
    return decode(Path(path).read_bytes())
