"""The shapes in a sample or a batch, whatever holds them. Needs no torch."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oomdoc.system.units import Shape

# All three are judgements.
_MAX_DEPTH = 4  # of containers within a sample
_MAX_FIELDS = 16  # a longer list is taken for a sequence, not for a sample's fields
_MAX_LABEL_CHARACTERS = 16  # a shorter word is a label or a key, and no text
_FILE_NAME = re.compile(r".{1,255}\.[A-Za-z]\w{1,4}")


def shapes_in(sample: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Shape]]:
    """Each part that has a size, by its name: an array, a picture, a text or a list."""
    if getattr(sample, "is_nested", False) is True:
        yield name, (sample.numel(),)
    elif isinstance(getattr(sample, "shape", None), tuple):
        yield name, tuple(sample.shape)
    elif hasattr(sample, "getbands"):  # a PIL image
        yield name, (sample.height, sample.width)
    elif isinstance(sample, str):
        if _is_text(sample):
            yield name, (len(sample),)
    elif isinstance(sample, tuple | list) and depth and _is_sequence(sample):
        yield name, (len(sample),)
    elif depth < _MAX_DEPTH:
        for key, part in _fields(sample):
            yield from shapes_in(part, f"{name}.{key}", depth + 1)


def elements_in(sample: Any) -> int:
    return sum(math.prod(shape) for _, shape in shapes_in(sample))


def _is_text(text: str) -> bool:
    is_label = text.isascii() and " " not in text and len(text) <= _MAX_LABEL_CHARACTERS
    return not is_label and not _FILE_NAME.fullmatch(text)


def _is_sequence(values: Sequence[Any]) -> bool:
    """Whether a list is one part, such as a text's tokens, as opposed to several fields."""
    return len(values) > _MAX_FIELDS or all(isinstance(value, int | float) or _is_word(value) for value in values)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and not _is_text(value)


def _fields(sample: Any) -> list[tuple[Any, Any]]:
    if isinstance(sample, tuple | list):
        return [("", sample)] if _is_sequence(sample) else list(enumerate(sample))
    if isinstance(sample, Mapping):
        return list(sample.items())
    return list(sample.to_dict().items() if hasattr(sample, "to_dict") else getattr(sample, "__dict__", {}).items())
