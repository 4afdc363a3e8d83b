"""Several cards for one process, and one rank that stands for several. Imports torch on use."""

import functools
import inspect
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from oomdoc.compat import patches
from oomdoc.engines.virtual import early_context
from oomdoc.record.options import MAX_GPUS
from oomdoc.system import frames

_CARDS_IN_A_SERVER = 8  # the usual number. More ranks than MAX_GPUS are taken to span several servers
_ONE_RANK = "OOMDOC_ONE_RANK"  # set where rank 0 is to stand for all the others
# Where launchers put a process's rank and the number of ranks: torchrun and its kind, Lightning, Open MPI and MPICH.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)

loaded_bytes: Counter[frames.Place] = Counter()  # by line: put back on the card they were saved from

_largest_group = 1
_has_used_gloo = False


def card_count() -> int:
    return min(max(_number("OOMDOC_CARD_COUNT"), _number("LOCAL_WORLD_SIZE"), 1), MAX_GPUS)


def simulated_ranks() -> int:
    """The number of ranks that this process stands for, as its launcher or its process groups have given it."""
    if _ONE_RANK not in os.environ:
        return 1
    return max(_largest_group, *(_number(count) for rank, count in _RANK_VARIABLES if rank in os.environ), 1)


def is_left_out() -> bool:
    """Whether this process is one of the ranks that rank 0 stands for."""
    return _ONE_RANK in os.environ and any(0 < _number(rank) < _number(count) for rank, count in _RANK_VARIABLES)


def notes() -> list[str]:
    if _has_used_gloo:
        return ["gloo stood in for NCCL, which takes 1 to 2 GiB more on a real card."]
    count = simulated_ranks()
    return [f"This is rank 0 of {count}, and the others were not run."] if count > 1 else []


def variables(gpus: int | None, ranks: int | None) -> dict[str, str]:
    """The environment in which one rank stands for all, with these cards. With `ranks`, no launcher is needed."""
    cards = gpus
    if not cards and ranks:
        cards = ranks if ranks <= MAX_GPUS else _CARDS_IN_A_SERVER
    found = {_ONE_RANK: "1", **(card_variables(cards) if cards else {})}
    return found | _first_ranks_variables(ranks, min(cards, ranks)) if cards and ranks else found


def card_variables(count: int) -> dict[str, str]:
    return {"OOMDOC_CARD_COUNT": str(count), "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


def list_every_card() -> None:
    """Make the count of cards and CUDA_VISIBLE_DEVICES agree. The command may have raised either."""
    listed = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    if listed != card_count():
        os.environ.update(card_variables(min(max(listed, card_count()), MAX_GPUS)))


@functools.cache
def connect() -> None:
    """Replace NCCL, which needs real cards: with a fake group where one rank stands for all, and else with gloo."""
    import torch

    if not torch.distributed.is_available():
        return
    if _ONE_RANK in os.environ:
        _fake_every_group()
        early_context.install()
        patches.LAUNCH_AGENT.wrap_on_import(_launch_first_rank_only)
    else:
        patches.START_PROCESS_GROUP.wrap(_start_on_gloo)


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _first_ranks_variables(ranks: int, local_ranks: int) -> dict[str, str]:
    """What torchrun would give rank 0."""
    return {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(local_ranks),
        "RANK": "0",
        "LOCAL_RANK": "0",
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
    }


def _launch_first_rank_only(_: object, config: Any, entry: Any, arguments: list[Any], *__: Any, **___: Any) -> Any:
    """Stand in for torchrun's agent, which would take a port and wait for the job's other machines."""
    given = _first_ranks_variables(config.max_nodes * config.nproc_per_node, config.nproc_per_node)
    if callable(entry):
        os.environ.update(given)
        return {0: entry(*arguments)}
    words = [str(word).replace("${local_rank}", "0") for word in (entry, *arguments)]
    rank = subprocess.Popen(words, env=os.environ | given)
    try:
        status = rank.wait()
    except KeyboardInterrupt:  # the agent passes it on and waits, where `subprocess.call` would kill the rank
        rank.send_signal(signal.SIGINT)
        status = rank.wait()
    if status:
        sys.exit(status if status > 0 else 128 - status)  # as a shell reports a signal
    return {}


def _start_on_gloo(start: Callable[..., None], backend: Any = None, *args: Any, **kwargs: Any) -> None:
    global _has_used_gloo
    if backend is None or "nccl" in str(backend):
        backend = "gloo"
        kwargs = {**kwargs, "device_id": None}
        _has_used_gloo = True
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
    global _largest_group
    call = inspect.signature(create).bind(*args, **kwargs)
    _largest_group = max(_largest_group, call.arguments["group_size"])
    call.arguments["backend"] = "fake"
    for name in call.arguments.keys() & {"backend_options", "pg_options", "device_id"}:  # these are NCCL's
        call.arguments[name] = None
    return create(*call.args, **call.kwargs)


class _EndedProcesses:
    """Stands in for what `spawn` returns."""

    processes = ()

    def join(self, *_: Any, **__: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def _spawn_first_rank_only(
    fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any
) -> _EndedProcesses:
    global _largest_group
    _largest_group = max(_largest_group, nprocs)
    fn(0, *args)
    return _EndedProcesses()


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
