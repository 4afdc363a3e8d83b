"""From a target, as the user wrote it, to a model and its hooks."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import pickle
import sys
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oomdoc.compat.modules import uncompiled
from oomdoc.jobs.model.inputs.hooks import Hooks, find_hooks
from oomdoc.jobs.model.left_out import find_left_out
from oomdoc.jobs.model.libraries import lightning
from oomdoc.jobs.model.libraries.by_name import closest, library_model
from oomdoc.jobs.model.libraries.feeds import Feed
from oomdoc.jobs.model.loading import excerpts, scripts
from oomdoc.jobs.model.loading.construction import as_model, construct, missing_arguments, parse_argument, takes
from oomdoc.jobs.model.loading.discovery import Finder, Found
from oomdoc.jobs.model.loading.importing import Source, import_file
from oomdoc.jobs.model.loading.sandbox import Flags, TrainingStarted, sandbox
from oomdoc.jobs.model.loading.targets import LIBRARIES, split_target
from oomdoc.jobs.model.loading.trainer_wrappers import without_trainer_wrapper
from oomdoc.jobs.plan import Size
from oomdoc.record.options import Options
from oomdoc.record.schema import Guess, LeftOut
from oomdoc.system import frames
from oomdoc.system.errors import UsageError, with_hint
from oomdoc.watcher.failures import out_of_memory_in

_MAX_REASON_CHARACTERS = 100  # of an error that a note quotes: about one line


@dataclass
class Target:
    """How to build a model, with all that its file or library says about training it.

    `load_target` makes one for `LoadedModel`, which calls `make_model`. That may add to `guesses` and `notes`, which
    `make_plan` then copies into the plan.
    """

    build: Callable[[], nn.Module]
    hooks: Hooks = field(default_factory=dict)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)  # those that the file made for itself
    script_optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None = None  # the one that it would make
    examples: list[Size] = field(default_factory=list)  # shapes of inputs that the file shows
    guesses: list[Guess] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cause_of: Callable[[BaseException], BaseException] = lambda error: error  # a line that was skipped, perhaps
    left_out: list[LeftOut] = field(default_factory=list)
    feed: Feed | None = None
    quantization_config: Mapping[str, Any] | None = None
    subfolder: str | None = None  # of a diffusers pipeline

    def make_model(self) -> nn.Module:
        model = self.build()
        model = uncompiled(model)  # compiling is for --compile to ask
        model = model.module if isinstance(model, nn.DataParallel) else model
        model = without_trainer_wrapper(model, self.notes)
        lightning.complete(model)
        return model


def load_target(options: Options, pickled_target: bytes | None) -> Target:
    arguments = dict(map(parse_argument, options.arguments))
    if pickled_target:
        value, hooks = pickle.loads(pickled_target)
        guesses: list[Guess] = []
        return Target(functools.partial(construct, value, options.target, arguments, guesses), hooks, guesses=guesses)
    where, name = split_target(options.target)
    if where in LIBRARIES:
        found = library_model(where, name, arguments)
        return Target(
            found.build, feed=found.feed, quantization_config=found.quantization_config, subfolder=found.subfolder
        )
    return _Loader(options, arguments).target


class _Loader:
    """Loads a target that is in a file or a module.

    `load_target` makes one and takes its `target`. The constructor imports the file and finds the model in it. The
    model is built later, when `Target.make_model` calls `_build`.
    """

    def __init__(self, options: Options, arguments: dict[str, Any]) -> None:
        where, name = split_target(options.target)
        self._where = where
        self._flags = Flags(arguments)
        self._source: Source | None = None
        self.target = target = Target(self._build)
        with self._running_their_code():
            path = Path(where) if Path(where).is_file() else _own_file_of(where)
            source = self._source = import_file(path) if path else None
            module = source.module if source else importlib.import_module(where)
            if not name and hasattr(module, "build_model"):
                name = "build_model"
            self._found = self._find(module, name)
            target.hooks = find_hooks(vars(module), target.notes, bool(source and source.is_script))
            target.optimizers = [value for value in vars(module).values() if isinstance(value, torch.optim.Optimizer)]
            if not source:
                return
            target.examples = scripts.example_shapes(source.tree)
            target.script_optimizer = excerpts.script_optimizer(source) if source.is_script else None
        target.cause_of = source.cause_of
        target.notes = target.notes + _notes_on_settings_left_out(source, options)
        if not options.inference:
            target.left_out = find_left_out(source)
        for statement, error in source.skipped[:1]:
            first_line = f"{type(error).__name__}: {error}".splitlines()[0]
            reason = textwrap.shorten(first_line, _MAX_REASON_CHARACTERS, placeholder="…")
            place = f"line {statement.lineno} of {Path(where).name}"
            target.notes.append(f"Went on without {place} and what depends on it. {reason.rstrip(':.')}.")

    @property
    def _arguments(self) -> dict[str, Any]:
        """Those of --arg that were not the script's own flags."""
        return {name: value for name, value in self._flags.given.items() if name not in self._flags.used}

    def _find(self, module: types.ModuleType, name: str) -> Found:
        finder = self._source and Finder(self._source, self._where)
        if not name and finder:
            found = finder.find(bool(self._arguments))
            self.target.guesses.append(Guess("model", found.name, f"{Path(self._where).name}:NAME or build_model()"))
            return found
        try:
            value = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            for statement, error in self._source.skipped if self._source else ():
                if name in scripts.assigned_in(statement):
                    raise error from None
            raise UsageError(f"{self._where} has nothing called {name}.{closest(name, dir(module))}") from None
        return Found(name, value, finder.site_of(name) if finder else None)

    def _build(self) -> nn.Module:
        found = self._found
        source = self._source
        is_maker = callable(found.value) and not isinstance(found.value, nn.Module)
        own = {key: value for key, value in self._flags.given.items() if is_maker and takes(found.value, key)}
        lacks_arguments = is_maker and missing_arguments(found.value, own)
        was_chosen_here = any(guess.what == "model" for guess in self.target.guesses)
        with self._running_their_code():
            is_as_in_file = lacks_arguments or (source and source.is_script and was_chosen_here)
            model = self._build_as_the_file_does(own) if is_as_in_file else None
            if model is not None:
                return model
            try:
                return construct(found.value, found.name, self._arguments | own, self.target.guesses)
            except UsageError:
                raise
            except Exception as error:  # some defaults have never been run together
                if is_as_in_file or own or out_of_memory_in(error):
                    raise
                model = self._build_as_the_file_does(own)
                if model is None:
                    raise
                return model

    def _build_as_the_file_does(self, overrides: dict[str, Any]) -> nn.Module | None:
        """Build the model by the file's own call. Returns None where `construct` should be tried instead."""
        source = self._source
        site = self._found.site
        if not source or not site:
            return None
        try:
            model = as_model(excerpts.build_as_at(source, site, overrides), self._found.name)
        except Exception as error:
            if out_of_memory_in(error):
                raise
            if source.is_script and not (self._flags.given and self._found.value):
                hint = f"Line {site.call.lineno} builds the model. Give what it lacks with --arg."
                raise with_hint(source.cause_of(error), hint) from None
            return None
        if not self._arguments.keys() <= overrides.keys():
            if self._found.value is None:
                raise UsageError(f"{self._where} has no flag {min(self._arguments)} for --arg to set.")
            return None
        if site.call.args or site.call.keywords:
            self.target.guesses.append(Guess("arguments", f"as on line {site.call.lineno}", "--arg"))
        return model

    @contextlib.contextmanager
    def _running_their_code(self) -> Iterator[None]:
        """Run the user's code in the sandbox, and add a hint to the errors that have a known cause."""
        try:
            with sandbox(self._flags):
                yield
        except TrainingStarted:
            raise UsageError(
                f"{self._where} starts training before its model is ready. Put the training under "
                'if __name__ == "__main__":, or name the file that defines the model.'
            ) from None
        except UsageError:
            raise
        except Exception as error:
            cause = self._source.cause_of(error) if self._source else error
            if self._flags.missing and ("None" in str(cause) or isinstance(cause, NameError)):
                flags = " ".join(f"--arg {name}=VALUE" for name in dict.fromkeys(self._flags.missing))
                with_hint(cause, f"The script requires flags, which were left empty. Set them with {flags}.")
            elif isinstance(cause, ModuleNotFoundError):
                with_hint(cause, f"Install it for {sys.executable}, or run oomdoc in the model's own environment.")
            raise cause from None


def _notes_on_settings_left_out(source: Source, options: Options) -> list[str]:
    """Note the script's autocast and torch.compile, which change the memory and are not repeated here."""
    called = {ast.unparse(site.call.func) for site in excerpts.sites(source)} if source.is_script else set()
    notes = []
    if any(name.endswith("autocast") for name in called) and not options.precision:
        notes.append("The script uses autocast, and this probe did not: add --precision amp-fp16 or amp-bf16.")
    if "torch.compile" in called and not options.compile:
        notes.append("The script uses torch.compile, and this probe did not: add --compile.")
    return notes


def _own_file_of(module: str) -> Path | None:
    """A module's source if it is the user's own, since that may be a script."""
    sys.path.insert(0, str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        spec = None
    if not spec:
        raise UsageError(f"There is no file or module {module}. Check the name, or install it.")
    path = Path(spec.origin or "")
    is_own = path.suffix == ".py" and path.stem != "__init__" and frames.origin_of(str(path)) == frames.USER
    return path if is_own and module not in sys.modules else None
