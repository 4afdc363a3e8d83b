"""A model inside a worker: built once on the CPU, so that each trial only has to move it to the card."""

import contextlib
import importlib
import os
from collections.abc import Sequence

import torch
from torch import nn

from oomdoc.engines import skip_weight_init
from oomdoc.engines.engine import Engine
from oomdoc.jobs.job import FixEffect, JobRun, TrialContext
from oomdoc.jobs.model.libraries.quantizing import quantization_for
from oomdoc.jobs.model.loading.target import Target, load_target
from oomdoc.jobs.model.loading.targets import split_target
from oomdoc.jobs.model.model_run import ModelRun
from oomdoc.jobs.model.random_draws import seed_everything
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import Options
from oomdoc.system.errors import UsageError
from oomdoc.system.host_memory import host_memory

_CARD_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_LIBRARIES_OF_LARGE_MODELS = ("hf", "diffusers")
# Of the host's RAM. The kernel may refuse to fork more weights, though their pages are untouched. It is a judgement.
_FORKED_SHARE = 0.25


class LoadedModel:
    """The `LoadedJob` of a model, which keeps the built model for the trials to share.

    The job's `open`, in jobs/kinds.py, makes one in the worker. The worker calls `preload`, and `forget` to let the
    model go. Each trial calls `start`. A model that starts CUDA as it is built cannot be preloaded, and each trial then
    builds its own.
    """

    def __init__(self, engine: Engine, options: Options, fixes: Sequence[FixEffect], pickled: bytes | None) -> None:
        self._engine = engine
        self._options = options
        self._fixes = fixes
        self._pickled = pickled
        self._target: Target | None = None
        self._model: nn.Module | None = None
        self._card_variables = {name: os.environ.get(name) for name in _CARD_VARIABLES}

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def preload(self) -> None:
        target, model = self._load()
        self._import_for_fixes(target, model)
        weights = [value for value in model.state_dict().values() if _has_storage(value)]
        weight_bytes = sum(weight.untyped_storage().nbytes() for weight in weights)
        if not self._engine.is_real and weight_bytes > _FORKED_SHARE * host_memory().total_bytes:
            self._model = None

    def forget(self) -> None:
        self._target = self._model = None

    def prepare_for(self, plan: Plan | None) -> None:
        """Do nothing: all that a model's trials share is loaded already."""

    def start(self, context: TrialContext) -> JobRun:
        # A model runs on the card that it is judged against, whichever one its file has named.
        for name, value in self._card_variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        return ModelRun(context, self._load)

    def run_unwatched(self) -> None:
        """Do nothing: a model does not pick its card."""

    def _load(self) -> tuple[Target, nn.Module]:
        if self._target is None or self._model is None:
            seed_everything()
            with self._engine.building():
                self._target = self._target or load_target(self._options, self._pickled)
                self._check_quantization(self._target)
                self._model = self._make_model(self._target)
        return self._target, self._model

    def _make_model(self, target: Target) -> nn.Module:
        """Build the model. A real card needs values, but a library's are random, so its weights can share them."""
        if self._engine.is_real and split_target(self._options.target)[0] in _LIBRARIES_OF_LARGE_MODELS:
            return skip_weight_init.build_with_shared_values(target.make_model)
        return target.make_model()

    def _check_quantization(self, target: Target) -> None:
        if not self._engine.runs_cuda and quantization_for(self._options, target.quantization_config):
            raise UsageError(
                f"{self._options.target} is quantised, which the {self._engine.name} engine cannot measure. "
                "Use another engine, or --quantize none for the unquantised model."
            )

    def _import_for_fixes(self, target: Target, model: nn.Module) -> None:
        """Import the libraries that fixes need once, and not in every trial."""
        may_try_any = self._options.fixes and hasattr(model, "from_pretrained")
        libraries = {fix.library for fix in self._fixes if may_try_any or fix.is_on(self._options)}
        if "peft" in libraries or target.quantization_config:  # peft imports it as it adds adapters
            libraries.add("bitsandbytes")
        for library in sorted(filter(None, libraries)):
            with contextlib.suppress(Exception):  # a trial that needs it will say why
                importlib.import_module(library)


def _has_storage(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided
