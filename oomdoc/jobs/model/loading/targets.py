"""How a model is named on the command line."""

import re
from pathlib import Path

from oomdoc.system.errors import UsageError

# A target's prefix, and its package.
LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "hf": "transformers", "diffusers": "diffusers"}


def split_target(target: str) -> tuple[str, str]:
    """Split a target into its file, module or library, and the name in that, which may be empty."""
    where, separator, name = target.partition(":")
    if where not in LIBRARIES:  # a path may hold colons
        where, separator, name = target.rpartition(":")
    is_drive_letter = re.fullmatch(r"[A-Za-z]", where)
    if not separator or _is_file(target) or is_drive_letter:
        return target, ""
    return where, name


def check_target(target: str) -> None:
    where, name = split_target(target)
    if where in LIBRARIES and name:
        return
    if _is_file(where):
        if Path(where).suffix.lower() in (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx"):
            raise UsageError(f"{where} holds weights. Name the Python file that defines the model instead.")
        if Path(where).suffix.lower() == ".ipynb":
            raise UsageError(f"{where} is a notebook. Call oomdoc.probe(model) inside it instead.")
    elif not (name and re.fullmatch(r"\w+(\.\w+)*", where)) or where.endswith(".py"):
        raise UsageError(
            f"There is no file {where}. A target is model.py, model.py:Name, package.module:name, "
            "torchvision:resnet50, timm:convnext_tiny, hf:openai-community/gpt2 or diffusers:NAME."
        )


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except (OSError, ValueError):
        return False
