"""`from_pretrained` from the config alone, in transformers, diffusers and timm.

The library builds the model, places it and quantises it as usual. Only the checkpoint is replaced: by tensors of the
model's own shapes, which take no memory and are never written to a file.
"""

import dataclasses
import inspect
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oomdoc.compat import patches
from oomdoc.engines import skip_weight_init
from oomdoc.system.units import first_few

Call = Callable[..., Any]

_NO_FILE = "no weights.safetensors"  # the path that the libraries are given, and by which the later wrappers know it
_WEIGHT_FILES = [f"*.{suffix}" for suffix in ("safetensors", "bin", "ckpt", "pt", "pth", "msgpack", "flashpack")]

_unquantised: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()
_awaiting_weights = False  # from the search for a checkpoint until its load
_names: dict[str, None] = {}  # of the models whose weights were not read, in order


def install() -> None:
    # Threads would put the weights on the card in a different order each time.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    wrappers: tuple[tuple[patches.Point, Callable[..., Any]], ...] = (
        (patches.TRANSFORMERS_FIND_WEIGHTS, _find_for_transformers),
        (patches.TRANSFORMERS_READ_WEIGHTS, _read),
        (patches.TRANSFORMERS_QUANTISE, _before_quantising),
        (patches.TRANSFORMERS_LOAD_WEIGHTS, _load),
        (patches.DIFFUSERS_FIND_WEIGHTS, _find_for_diffusers),
        *((finder, lambda *_, **__: None) for finder in patches.DIFFUSERS_FIND_SHARDS),
        (patches.DIFFUSERS_READ_WEIGHTS, _read),
        (patches.DIFFUSERS_QUANTISE, _before_quantising),
        (patches.DIFFUSERS_LOAD_WEIGHTS, _load),
        (patches.DIFFUSERS_DOWNLOAD, _download_all_but_weights),
        (patches.DIFFUSERS_FIND_VARIANTS, _assume_variant),
        (patches.TIMM_LOAD_WEIGHTS, _load_for_timm),
    )
    for point, wrapper in wrappers:
        point.wrap_on_import(wrapper)


def notes() -> list[str]:
    return [f"No weights were read for {first_few(list(_names))}: the config was enough."] if _names else []


def _await_weights(name: object) -> None:
    global _awaiting_weights
    _awaiting_weights = True
    _names[Path(str(name)).name if os.path.isdir(str(name)) else str(name)] = None


def _find_for_transformers(find: Call, *args: Any, **kwargs: Any) -> Any:
    global _awaiting_weights
    _awaiting_weights = False  # an earlier load may have failed halfway
    given = inspect.signature(find).bind(*args, **kwargs).arguments
    name = given["pretrained_model_name_or_path"]
    is_adapter = (given.get("transformers_explicit_filename") or "").startswith("adapter")
    if name is None or is_adapter or given.get("gguf_file"):  # a GGUF file holds the config too
        return find(*args, **kwargs)
    _await_weights(name)
    return [_NO_FILE], None


def _find_for_diffusers(find: Call, name: object, **options: Any) -> str:
    _await_weights(name)
    return _NO_FILE


def _read(read: Call, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Read a checkpoint, or give one float32 tensor in place of ours.

    transformers asks the weights for their type where the config names none. Such old models are in float32.
    """
    if file != _NO_FILE:
        return read(file, *args, **kwargs)
    return {"weight": torch.empty(0, dtype=torch.float32, device="cpu")}


def _before_quantising(prepare: Call, quantizer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Note the model's tensors before it is quantised, unless its checkpoint would be quantised already.

    Such a checkpoint has the shapes of the quantised model. One of bitsandbytes adds scales of its own, so it is
    treated as unquantised.
    """
    if _awaiting_weights:
        if quantizer.quantization_config.quant_method == "bitsandbytes":
            quantizer.pre_quantized = False
        if not quantizer.pre_quantized:
            _unquantised[model] = _saved_tensors(model)
    return prepare(quantizer, model, *args, **kwargs)


def _load(load: Call, *args: Any, **kwargs: Any) -> Any:
    """Load stand-ins for the model's own tensors, in place of the checkpoint that was never fetched."""
    global _awaiting_weights
    call = inspect.signature(load).bind(*args, **kwargs)
    given = call.arguments
    files = "checkpoint_files" if "checkpoint_files" in given else "resolved_model_file"
    if _NO_FILE not in (given.get(files) or ()):
        return load(*args, **kwargs)
    _awaiting_weights = False
    model = given["model"]
    saved = _unquantised.pop(model, None) or _saved_tensors(model)
    given["state_dict"] = {name: _stand_in(tensor) for name, tensor in saved.items()}
    given[files] = None
    if "loaded_keys" in given:
        given["loaded_keys"] = list(saved)
    if settings := given.get("load_config"):  # these are the model's own names, so none is to be converted
        given["load_config"] = dataclasses.replace(settings, weight_mapping=[])
    _keep_off_the_disk(settings.device_map if settings else given.get("device_map"))
    return load(*call.args, **call.kwargs)


def _saved_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that the model's checkpoint would hold, by name."""
    tied = getattr(model, "all_tied_weights_keys", None) or ()
    state = model.state_dict(keep_vars=True).items()
    return {name: value for name, value in state if name not in tied and isinstance(value, torch.Tensor)}


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "meta" and not isinstance(tensor, nn.Parameter):  # a buffer that the model has computed
        return tensor
    whole_shape = getattr(tensor, "ds_shape", tensor.shape)  # ZeRO-3 has already sharded it
    return skip_weight_init.weight(whole_shape, tensor.dtype)


def _keep_off_the_disk(device_map: dict[str, Any] | None) -> None:
    """Put on the host what the map puts on disk. The card sees no difference, and gigabytes would be written."""
    if device_map:
        device_map.update({name: "cpu" for name, device in device_map.items() if device == "disk"})


def _download_all_but_weights(download: Call, *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
    return download(*args, ignore_patterns=[*(ignore_patterns or ()), *_WEIGHT_FILES], **kwargs)


def _assume_variant(identify: Call, folder: str, variant: str | None, config: dict[str, Any]) -> dict[str, str]:
    return dict.fromkeys(config, variant) if variant else {}


def _load_for_timm(load: Call, model: nn.Module, pretrained_cfg: Any = None, *args: Any, **kwargs: Any) -> None:
    source = pretrained_cfg or getattr(model, "pretrained_cfg", None) or {}
    if any(map(source.get, ("hf_hub_id", "url", "file"))):
        _names[source.get("architecture") or type(model).__name__] = None
    else:  # it has none, which timm will say
        load(model, pretrained_cfg, *args, **kwargs)
