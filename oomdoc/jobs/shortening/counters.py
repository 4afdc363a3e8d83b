"""A loop's counters: the job's own integers and lists that gain the same amount in every round.

They are known by their paths from a running frame, and never by a reference, which would keep the job's objects alive.
"""

import collections
import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch

from oomdoc.compat.variables import locals_of, set_local
from oomdoc.jobs.shortening.numbers import Round, TracedInt, modulus_of, traced
from oomdoc.jobs.tracing import hooks
from oomdoc.system import frames

# These are judgements that bound the cost of a search. Lightning's `global_step` lies six objects deep.
_MAX_OBJECTS = 6000
_MAX_DEPTH = 7
_MAX_ITEMS = 64  # of a dict or a list that is searched
_OUTGROWN_FACTOR = 2  # of the length at which a list was emptied. Past it, the list is taken to grow for good
_INTEGERS = (int, TracedInt)
_LISTS = (list, collections.deque)
# These may gather results too, but nothing can be added to them in the job's place.
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
_ARRAYS = (numpy.ndarray, torch.Tensor)
_PLAIN_HOLDERS = ("SimpleNamespace", "Namespace")  # of the standard library's classes, those that hold a job's state
_CLOSED_MODULES = ("oomdoc", "torch.utils.data", "numpy")
_LAYERS_PARTS = ("_modules", "_parameters", "_buffers")


class Path(NamedTuple):
    code: types.CodeType  # of the frame that it starts from
    is_global: bool
    keys: tuple[str | int, ...]  # a variable's name, and then those of attributes or items


class Cycle(NamedTuple):
    """The lengths, between rounds, of a list that the job fills and then empties."""

    rate: int
    shortest: int
    longest: int
    is_due: bool  # it must be seen at its fullest: memory has changed since, or it has been emptied only once


class Slot(NamedTuple):
    """Where a path leads just now. Do not keep it: it holds the job's objects."""

    holder: Any  # a dict, a list, or the frame whose variable it is
    key: Any
    value: Any

    @property
    def amount(self) -> int:
        return self.value.real if self.is_integer else len(self.value)

    @property
    def is_integer(self) -> bool:
        return type(self.value) in _INTEGERS

    @property
    def is_list(self) -> bool:
        return type(self.value) in _LISTS

    @property
    def is_unchanged(self) -> bool:
        contents = locals_of(self.holder) if isinstance(self.holder, types.FrameType) else self.holder
        return contents[self.key] is self.value

    def set(self, value: int) -> None:
        if isinstance(self.holder, types.FrameType):
            set_local(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


class Counters:
    """Finds one loop's counters, keeps their rates up to date, and traces them.

    Each `LoopHistory` has one. At the end of each round that is worth it, its `Rounds` calls `read`, and hands back
    what it got the time before. The first two readings search the frames; later ones follow the paths that were found.
    """

    def __init__(self, cyclic: set[Path]) -> None:
        """`cyclic` is shared by all loops. A list that shrinks in one would be pushed past its bound by any."""
        self._cyclic = cyclic
        self.list_rates: dict[int, int] = {}  # by the id of each list that is traced
        self._rates: dict[Path, int] = {}  # of those that have gained in two rounds running
        self._gains: dict[Path, int] | None = None  # in the latest round
        self._cycles: dict[Path, Cycle] = {}
        self._moduli: dict[Path, int] = {}  # of the integers that wrap round
        self._measured_rounds = 0

    @property
    def is_searched(self) -> bool:
        return self._measured_rounds >= 1

    @property
    def is_settled(self) -> bool:
        """Whether the rates are known, and none has just stopped."""
        return self._measured_rounds >= 2 and all((self._gains or {}).get(path) for path in self._rates)

    def search_again(self) -> None:
        self.list_rates, self._rates, self._gains, self._measured_rounds = {}, {}, None, 0

    def read(self, earlier: dict[Path, tuple[int, int]] | None) -> dict[Path, tuple[int, int]]:
        """Each candidate's count and, for a list, its identity. `earlier` is from the start of a whole round."""
        slots = reachable_slots() if self._gains is None else self.slots()
        now = {path: (slot.amount, id(slot.value) if slot.is_list else 0) for path, slot in slots.items()}
        if earlier is None:
            return now
        gains = {}
        for path in now.keys() & earlier.keys():
            gain = now[path][0] - earlier[path][0]
            is_replaced = now[path][1] != earlier[path][1]
            if gain < 0 and not is_replaced and not slots[path].is_integer:
                self._cyclic.add(path)
            if gain < 0 and slots[path].is_list:
                self._note_emptying(path, longest=earlier[path][0], shortest=now[path][0])
            elif path in self._cycles and now[path][0] > _OUTGROWN_FACTOR * self._cycles[path].longest:
                del self._cycles[path]
                self._cyclic.discard(path)
            if modulus := modulus_of(slots[path].value):
                self._moduli[path] = modulus
            was_cyclic = path in self._cyclic or path in self._cycles or path in self._moduli
            is_cyclic = gain < 0 or is_replaced or was_cyclic
            if not is_cyclic and (gain > 0 or self._gains is not None):
                gains[path] = gain
            last_gain = (self._gains or {}).get(path)
            if is_cyclic or gain == last_gain == 0:
                self._rates.pop(path, None)
            elif gain and last_gain and (gain == last_gain or path not in self._rates):
                self._rates[path] = gain
        self._measured_rounds += 1
        unread = {path: gain for path, gain in (self._gains or {}).items() if path not in now or path not in earlier}
        self._gains = unread | gains
        return {path: reading for path, reading in now.items() if path in self._gains or path in self._cycles}

    def slots(self) -> dict[Path, Slot]:
        """Where the counters are just now. Of two paths to one place, only the first is given."""
        running = {frame.f_code: frame for frame in _running_frames()}
        found: dict[Any, tuple[Path, Slot]] = {}
        for path in (*(self._gains or ()), *self._cycles, *self._moduli):
            slot = _resolve(path, running[path.code]) if path.code in running else None
            if slot:
                found.setdefault(_identity(slot), (path, slot))
        return dict(found.values())

    def rated_slots(self) -> list[tuple[Slot, int]]:
        """Each counter's place, with what a round adds to it."""
        return [(slot, self._rates[path]) for path, slot in self.slots().items() if path in self._rates]

    def cycling_slots(self) -> list[tuple[Slot, Cycle]]:
        slots = self.slots() if self._cycles else {}
        return [(slot, self._cycles[path]) for path, slot in slots.items() if path in self._cycles and slot.is_list]

    def wrapping_slots(self) -> list[tuple[Slot, int]]:
        """The place of each integer that wraps round, with its modulus."""
        slots = self.slots() if self._moduli else {}
        return [(slot, self._moduli[path]) for path, slot in slots.items() if path in self._moduli and slot.is_integer]

    def await_cycles(self) -> None:
        self._cycles = {path: cycle._replace(is_due=True) for path, cycle in self._cycles.items()}

    def trace(self, this_round: Round) -> None:
        """Swap each integer for a traced one. A list's length is traced where the user's code tests it."""
        assert self._gains is not None
        this_round.is_listening = True
        self.list_rates = {}
        for path, slot in self.slots().items():
            rate = self._rates.get(path) or self._gains.get(path, 0)
            if slot.is_list:
                self.list_rates[id(slot.value)] = rate
            elif rate and slot.is_integer:
                slot.set(traced(slot.value, {this_round: rate}))

    def _note_emptying(self, path: Path, longest: int, shortest: int) -> None:
        rate = self._cycles[path].rate if path in self._cycles else self._rates.get(path, 0)
        if rate > 0:
            self._cycles[path] = Cycle(rate, shortest, longest, is_due=path not in self._cycles)


def _running_frames() -> Iterator[types.FrameType]:
    """The frames of the user's code and of libraries other than torch, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frames.origin_of(frame.f_code.co_filename) <= frames.LIBRARY:
            yield frame
        frame = frame.f_back


def reachable_slots() -> dict[Path, Slot]:
    """Every integer and list that the running frames reach, nearest first."""
    waiting: collections.deque[tuple[Path, Any, Any]] = collections.deque()
    for frame in _running_frames():
        variables = locals_of(frame)
        if variables is not frame.f_globals:
            waiting.append((Path(frame.f_code, False, ()), frame, variables))
        if frames.origin_of(frame.f_code.co_filename) == frames.USER:
            waiting.append((Path(frame.f_code, True, ()), frame.f_globals, frame.f_globals))
    found = {}
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_OBJECTS:
        start, holder, contents = waiting.popleft()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        for key, value in list(contents.items() if isinstance(contents, dict) else enumerate(contents)):
            if type(key) not in (str, int) or key in _LAYERS_PARTS or str(key).startswith("__"):
                continue
            path = start._replace(keys=(*start.keys, key))
            if _is_countable(holder, key, value):
                found[path] = Slot(holder, key, value)
            inner = _contents_of(value) if len(path.keys) < _MAX_DEPTH else None
            if inner:
                waiting.append((path, inner, inner))
    return found


def _resolve(path: Path, frame: types.FrameType) -> Slot | None:
    contents: Any = frame.f_globals if path.is_global else locals_of(frame)
    holder = contents if path.is_global else frame
    with contextlib.suppress(LookupError, TypeError):  # the job has changed what is there
        for key in path.keys[:-1]:
            holder = contents = _contents_of(contents[key], is_searching=False)
        value = dict.__getitem__(contents, path.keys[-1]) if isinstance(contents, dict) else contents[path.keys[-1]]
        if _is_countable(holder, path.keys[-1], value):
            return Slot(holder, path.keys[-1], value)
    return None


def _identity(slot: Slot) -> Any:
    return id(slot.value) if slot.is_list else (id(slot.holder), slot.key)


def _is_countable(holder: Any, key: Any, value: Any) -> bool:
    if type(value) in _LISTS:
        return key not in hooks.trimmed_names
    if type(value) in _ARRAYS:
        return value.ndim > 0 and not getattr(value, "is_nested", False)
    if type(value) in _DICTS:
        return True
    return type(value) in _INTEGERS and type(holder) is not tuple


def _contents_of(value: Any, is_searching: bool = True) -> Any:
    """The dict or list that holds an object's state, if it may hold a job's counters. None of its code is run."""
    kind = type(value)
    if kind in (*_DICTS, list, tuple):
        return value if len(value) <= _MAX_ITEMS or not is_searching else None
    module = getattr(kind, "__module__", None) or ""
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and module != "__main__"
    if (is_standard and kind.__name__ not in _PLAIN_HOLDERS) or module.startswith(_CLOSED_MODULES):
        return None
    if issubclass(kind, dict) and len(value):
        return value
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        return attributes if type(attributes) is dict else None
    return None
