"""Several cards for one process, and one rank of several with no launcher. Imports torch on use."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from oomdoc.compat import patches
from oomdoc.record.options import MAX_GPUS
from oomdoc.system import frames

_CARDS_IN_A_SERVER = 8  # the usual number. More ranks than MAX_GPUS are taken to span several servers

notes: list[str] = []
loaded_bytes: Counter[frames.Place] = Counter()  # by line: put back on the card they were saved from


def card_count() -> int:
    return int(os.environ.get("OOMDOC_CARD_COUNT") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def simulated_ranks() -> int | None:
    """The number of ranks, if this process stands for all of them."""
    return int(os.environ["OOMDOC_RANKS"]) if "OOMDOC_RANKS" in os.environ else None


def variables(gpus: int | None, ranks: int | None) -> dict[str, str]:
    """The environment variables for several cards and, with `ranks`, those that torchrun would give rank 0."""
    cards = gpus
    if not cards and ranks:
        cards = ranks if ranks <= MAX_GPUS else _CARDS_IN_A_SERVER
    found: dict[str, object] = {}
    if cards:
        found |= {"OOMDOC_CARD_COUNT": cards, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(cards)))}
    if cards and ranks:
        found |= {
            "OOMDOC_RANKS": ranks,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": min(cards, ranks),
            "RANK": 0,
            "LOCAL_RANK": 0,
            "GROUP_RANK": 0,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "none",
        }
    return {name: str(value) for name, value in found.items()}


def connect() -> None:
    """Replace NCCL, which needs real cards: with a fake group under --ranks, and otherwise with gloo."""
    import torch

    if not torch.distributed.is_available():
        return
    if count := simulated_ranks():
        _fake_every_group()
        notes.append(f"This is rank 0 of {count}, and the others were not run.")
    else:
        patches.START_PROCESS_GROUP.wrap(_start_on_gloo)


def _start_on_gloo(start: Callable[..., None], backend: Any = None, *args: Any, **kwargs: Any) -> None:
    if backend is None or "nccl" in str(backend):
        backend = "gloo"
        kwargs = {**kwargs, "device_id": None}
        notes.append("gloo stood in for NCCL, which takes 1 to 2 GiB more on a real card.")
    start(backend, *args, **kwargs)


def _fake_every_group() -> None:
    """Make every process group a fake one.

    The patches lie below `init_process_group` and `new_group`, which libraries may have imported by name already.
    """
    from torch.distributed import HashStore

    from oomdoc.compat import distributed

    def rendezvous_alone(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[tuple[Any, int, int]]:
        yield HashStore(), max(rank, 0), world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])

    patches.RENDEZVOUS.set(rendezvous_alone)
    patches.NEW_PROCESS_GROUP.wrap(_new_fake_group)
    for point in patches.SPAWNERS:
        point.set(_spawn_first_rank_only)
    distributed.allow_fake_groups()
    distributed.skip_ddp_all_reduce()
    patches.CHOOSE_RESTORER.wrap(_note_loads_onto_saved_card)


def _new_fake_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(create).bind(*args, **kwargs)
    call.arguments["backend"] = "fake"
    for name in call.arguments.keys() & {"backend_options", "pg_options", "device_id"}:  # these are NCCL's
        call.arguments[name] = None
    return create(*call.args, **call.kwargs)


def _spawn_first_rank_only(fn: Callable[..., Any], args: tuple[Any, ...] = (), *_: Any, **__: Any) -> None:
    fn(0, *args)


def _note_loads_onto_saved_card(choose: Callable[..., Any], map_location: Any) -> Callable[..., Any]:
    """Count the bytes that `torch.load` puts back on the card that they were saved from.

    That card is rank 0's own, but would not be any other rank's.
    """
    restore = choose(map_location)
    place = frames.users_place() or frames.Place()
    earlier_bytes = loaded_bytes[place]
    total_bytes = 0

    def restore_and_note(storage: Any, location: str) -> Any:
        nonlocal total_bytes
        if location.startswith("cuda"):
            total_bytes += storage.nbytes()
            loaded_bytes[place] = max(earlier_bytes, total_bytes)
        return restore(storage, location)

    return restore if map_location is not None else restore_and_note
