"""Loading PyTorch's allocator snapshots, of any version, without running anything that they name."""

import contextlib
import io
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

from oomdoc.system.errors import UsageError
from oomdoc.system.units import MIB

if sys.platform == "linux":
    import resource

# Judgements, which bound the time and memory that a damaged snapshot can take.
MAX_EVENTS = 30_000_000  # and as many blocks
MAX_DEVICES = 256
_SPARE_BYTES = 256 * MIB  # that unpickling may take from the start
_BYTES_PER_BYTE_READ = 32  # that it may take on top of those

_MAX_NUMBER = 2**64  # no address or size has more bits
_HOW_TO_MAKE_ONE = "Make one with torch.cuda.memory._dump_snapshot()."
_ADDRESSED_ACTIONS = frozenset(
    ("alloc", "free", "free_requested", "segment_alloc", "segment_free", "segment_map", "segment_unmap")
)


@dataclass
class DeviceHistory:
    """One device's part of a snapshot, checked and in the form that `Ledger` reads."""

    index: int
    segments: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)


class _DataOnlyUnpickler(pickle.Unpickler):
    """Refuses every class and function. A pickle can only run what it can name, and a snapshot names nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesCode(f"{module}.{name}"[:80])

    def persistent_load(self, _: Any) -> NoReturn:
        raise _NamesCode("a tensor's storage")


class _NamesCode(Exception):
    """The pickle asks for something other than plain data."""


def unpickle(stream: IO[bytes], name: str) -> Any:
    try:
        with io.BufferedReader(_Metered(stream), MIB) as metered:
            return _DataOnlyUnpickler(metered).load()
    except _NamesCode as error:
        raise UsageError(
            f"{name} is not a memory snapshot: it needs {error}, and a snapshot holds plain data only. Nothing in it "
            f"was run. For a model, use `oomdoc probe` on its source file."
        ) from None
    except MemoryError:
        raise UsageError(
            f"{name} is damaged, or too large for this computer's memory. Copy or dump it again."
        ) from None
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise UsageError(f"{name} is a pickle that is cut short or damaged. Copy or dump it again.") from None


class _Metered(io.RawIOBase):
    """Lets memory grow only in step with what has been read, on Linux.

    One damaged byte can otherwise make the unpickler fill 64 GiB for its table of objects.
    `unpickle` puts one round its stream. Each read sets the whole process's limit on address space a little higher,
    and `close` puts the original limit back.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.allowed_bytes: int | None = None
        if sys.platform == "linux":
            self.limits = resource.getrlimit(resource.RLIMIT_AS)
            with contextlib.suppress(OSError):
                pages = int(Path("/proc/self/statm").read_text().split()[0])
                self.allowed_bytes = pages * resource.getpagesize() + _SPARE_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.stream.read(min(len(buffer), MIB))
        buffer[: len(data)] = data
        if sys.platform == "linux" and self.allowed_bytes:
            self.allowed_bytes += _BYTES_PER_BYTE_READ * len(data)
            soft_limit, hard_limit = self.limits
            if soft_limit == resource.RLIM_INFINITY or self.allowed_bytes < soft_limit:
                resource.setrlimit(resource.RLIMIT_AS, (self.allowed_bytes, hard_limit))
        return len(data)

    def close(self) -> None:
        if sys.platform == "linux" and not self.closed:
            resource.setrlimit(resource.RLIMIT_AS, self.limits)
        super().close()


def device_histories(content: Any, name: str) -> list[DeviceHistory]:
    """Check a snapshot, or its bare list of segments, and split it among the devices that were used."""
    segments = content.get("segments") if isinstance(content, dict) else content
    if not isinstance(segments, list) or (segments and not _is_segment(segments[0])):
        raise UsageError(f"{name} is not a PyTorch memory snapshot: it has no list of segments. {_HOW_TO_MAKE_ONE}")
    traces = (content.get("device_traces") if isinstance(content, dict) else None) or []
    devices: dict[int, DeviceHistory] = {}
    checker = _Checker()
    try:
        event_count = sum(map(len, traces))
        block_count = sum(len(segment["blocks"]) for segment in segments)
        if max(event_count, block_count) > MAX_EVENTS:
            raise UsageError(f"{name} has over {MAX_EVENTS:,} events or blocks. Record it with a lower max_entries.")
        for segment in segments:
            index = _number(segment.get("device", 0))
            devices.setdefault(index, DeviceHistory(index)).segments.append(checker.segment(segment))
        for index, trace in enumerate(traces):
            if events := checker.events(trace):
                devices.setdefault(index, DeviceHistory(index)).events = events
    except KeyError as error:
        raise UsageError(f"{name} is a damaged snapshot: an entry has no {error}. Dump it again.") from None
    except (TypeError, AttributeError, ValueError, OverflowError, IndexError):
        raise UsageError(f"{name} is a damaged snapshot: a value has the wrong type or size. Dump it again.") from None
    if len(devices) > MAX_DEVICES:
        raise UsageError(f"{name} is a damaged snapshot: it has over {MAX_DEVICES} devices. Dump it again.")
    if not devices:
        raise UsageError(f"{name} is a snapshot with nothing on any GPU. Dump it while the job's tensors are alive.")
    return [devices[index] for index in sorted(devices)]


def _is_segment(value: Any) -> bool:
    return isinstance(value, dict) and "blocks" in value


def _number(value: Any) -> int:
    """Return a size, address or index as it is. Raises `ValueError` if it cannot be one."""
    if type(value) is not int or not 0 <= value < _MAX_NUMBER:
        raise ValueError
    return value


class _Checker:
    """Checks, and mends in place, every value of a snapshot that is read later.

    `device_histories` makes one, passes it each segment and then each device's events, and turns what it raises into
    a `UsageError`. Equal stacks become one object, so that each is looked into only once.
    """

    def __init__(self) -> None:
        self.stacks: dict[tuple[int, ...], list[dict[str, Any]]] = {}

    def segment(self, segment: dict[str, Any]) -> dict[str, Any]:
        _number(segment["address"])
        if sum(_number(block["size"]) for block in segment["blocks"]) > _number(segment["total_size"]):
            raise ValueError
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                history = block.get("history")  # up to torch 2.0
                block["frames"] = self._stack((history[0] if history else block).get("frames"))
        return segment

    def events(self, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for event in events:
            action = event["action"]
            _number(event.setdefault("size", 0))
            if action in _ADDRESSED_ACTIONS:
                _number(event["addr"])
            elif action == "oom":
                _number(event.get("device_free", 0))
            # Where a block was freed is never reported, and letting go of those stacks halves the work.
            event["frames"] = self._stack(event.get("frames")) if action in ("alloc", "oom") else ()
        return events if any(event["action"] != "snapshot" for event in events) else []

    def _stack(self, frames: list[dict[str, Any]] | None) -> Any:
        if not frames:
            return ()
        key = tuple(map(id, frames))  # a pickle holds each distinct frame once
        if key not in self.stacks:
            for frame in frames:
                has_names = type(frame["filename"]) is type(frame["name"]) is str
                if not has_names or abs(int(frame["line"])) >= _MAX_NUMBER:
                    raise ValueError
                frame["line"] = int(frame["line"])
            self.stacks[key] = frames
        return self.stacks[key]
