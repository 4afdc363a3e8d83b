"""Models from torchvision, timm, transformers and diffusers, by name and without their weights."""

import difflib
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from oomdoc.compat.imports import hidden
from oomdoc.jobs.model.libraries.diffusion import Diffusion
from oomdoc.jobs.model.libraries.feeds import Feed
from oomdoc.jobs.model.libraries.vision_language import VisionLanguage, takes_images
from oomdoc.jobs.model.loading.targets import LIBRARIES
from oomdoc.system.errors import UsageError

_DENOISER_FOLDERS = (None, "unet", "transformer")  # of a pipeline


@dataclass(frozen=True)
class LibraryModel:
    build: Callable[[], nn.Module]
    feed: Feed | None = None
    quantization_config: Mapping[str, Any] | None = None
    subfolder: str | None = None


def library_model(prefix: str, name: str, arguments: dict[str, Any]) -> LibraryModel:
    return _LOADERS[prefix](_import_library(prefix), name, arguments)


def closest(name: str, known: list[str]) -> str:
    """A sentence for an error message, which suggests the known names that are most like this one."""
    close = difflib.get_close_matches(name, known)
    return f" Did you mean {' or '.join(close)}?" if close else " Check the name."


def _import_library(prefix: str) -> Any:
    try:
        return _import_diffusers() if prefix == "diffusers" else importlib.import_module(LIBRARIES[prefix])
    except ModuleNotFoundError as error:
        raise UsageError(f"{prefix}: targets need {error.name}. Install it: pip install {error.name}") from None


def _import_diffusers() -> Any:
    """Import diffusers without bitsandbytes, which would start CUDA.

    No trial could then be forked, and each would import everything anew.
    """
    if importlib.util.find_spec("peft"):
        importlib.import_module("peft")  # which must still see it
    with hidden("bitsandbytes"):
        return importlib.import_module("diffusers")


def _torchvision(library: Any, name: str, arguments: dict[str, Any]) -> LibraryModel:
    known = library.models.list_models()
    if name.lower() not in known:
        raise UsageError(f"torchvision has no model {name}.{closest(name, known)}")
    builder = library.models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments = {"weights_backbone": None, **arguments}  # or it would be downloaded
    return LibraryModel(functools.partial(builder, **arguments))


def _timm(library: Any, name: str, arguments: dict[str, Any]) -> LibraryModel:
    if not library.is_model(name):
        raise UsageError(f"timm has no model {name}.{closest(name, library.list_models())}")
    return LibraryModel(functools.partial(library.create_model, name, **arguments))


def _hugging_face(library: Any, name: str, arguments: dict[str, Any]) -> LibraryModel:
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False, **arguments)
    except (OSError, ValueError) as error:
        raise _no_config(name, error) from None
    named = (getattr(library, class_name, None) for class_name in config.architectures or ())
    model_class = next(filter(None, named), None)
    build = model_class._from_config if model_class else library.AutoModel.from_config
    parts = [config, *(getattr(config, part_name, None) for part_name in getattr(config, "sub_configs", ()))]

    def stated(key: str) -> Any:
        return next(filter(None, (getattr(part, key, None) for part in parts)), None)

    config.dtype = stated("dtype")  # which `from_pretrained` keeps too
    feed = VisionLanguage() if takes_images(model_class, config) else None
    return LibraryModel(functools.partial(build, config), feed, stated("quantization_config"))


def _diffusers(library: Any, name: str, arguments: dict[str, Any]) -> LibraryModel:
    config, subfolder = _denoiser_config(library, name)
    model_class = getattr(library, config["_class_name"], None)
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise UsageError(f"diffusers has no model {config['_class_name']}. Upgrade it: pip install -U diffusers")
    known = list(inspect.signature(model_class.__init__).parameters)
    if unknown := arguments.keys() - known:
        raise UsageError(f"{model_class.__name__} has no setting {min(unknown)}.{closest(min(unknown), known)}")
    quantization = config.pop("quantization_config", None)
    build = functools.partial(model_class.from_config, config, **arguments)  # type: ignore[attr-defined]
    return LibraryModel(build, Diffusion(), quantization, subfolder)


def _denoiser_config(library: Any, name: str) -> tuple[dict[str, Any], str | None]:
    errors = []
    for subfolder in _DENOISER_FOLDERS:
        try:
            config = library.UNet2DModel.load_config(name, subfolder=subfolder)  # any model's class reads any config
        except (OSError, ValueError) as error:
            errors.append(error)
        else:
            if isinstance(config, dict) and "_class_name" in config:
                return config, subfolder
            errors.append(ValueError("It names no class of diffusers. For a transformers model write hf:NAME."))
    raise _no_config(name, errors[0])


def _no_config(name: str, error: Exception) -> UsageError:
    reason = str(error).strip().splitlines()[0]
    return UsageError(f"Cannot get the config of {name}: {reason} Check the name, or give a local folder.")


_LOADERS = {"torchvision": _torchvision, "timm": _timm, "hf": _hugging_face, "diffusers": _diffusers}
