"""Rewrite a script's call of `from_pretrained`."""

import ast
import importlib.metadata
from collections.abc import Iterator

from oomdoc.editing.python_file import PythonFile, keyword_of
from oomdoc.editing.rewrites import Rewrite

_FIRST_WITH_DTYPE = (4, 56)  # transformers called it `torch_dtype` before, as diffusers does


def with_dtype(file: PythonFile, call: ast.Call, dtype: str, is_diffusers: bool) -> Iterator[Rewrite]:
    is_old = is_diffusers or keyword_of(call, "torch_dtype") or _transformers_version() < _FIRST_WITH_DTYPE
    torch, imports = file.importing("torch", None, call)
    yield from imports
    yield file.set_keyword(
        call, "torch_dtype" if is_old and not keyword_of(call, "dtype") else "dtype", f"{torch}.{dtype}"
    )


def _transformers_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, importlib.metadata.version("transformers").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()
