"""Keeps Hugging Face's `datasets` from starting more processes than there are cores, in every trial anew."""

from collections.abc import Callable
from typing import Any

from oomdoc.compat import patches
from oomdoc.system.processes import core_count

# A judgement. A larger set may be in the job's cache, whose files are named after its count of processes.
_MOST_ROWS = 100_000


def start_few_processes() -> None:
    patches.MAP_DATASET.wrap_on_import(_map)


def _map(own_map: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("num_proc") and len(dataset) <= _MOST_ROWS:
        kwargs["num_proc"] = min(kwargs["num_proc"], max(2, core_count()))  # with one, it takes another path
    return own_map(dataset, *args, **kwargs)
