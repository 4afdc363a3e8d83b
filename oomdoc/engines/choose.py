"""Which engine, and which card, the flags and the machine call for."""

import dataclasses
import os
import re
from dataclasses import dataclass

from oomdoc.engines.cuda import nvml, troubles
from oomdoc.engines.cuda.engine import CudaEngine
from oomdoc.engines.engine import Engine
from oomdoc.engines.portable.engine import PortableEngine
from oomdoc.engines.virtual import build, ranks
from oomdoc.engines.virtual.engine import VirtualEngine
from oomdoc.record.cards import DEFAULT_CARD, Card, RealCard, capped, find_card
from oomdoc.record.options import Options
from oomdoc.record.schema import Device, Process
from oomdoc.system.errors import MeasureError, UsageError
from oomdoc.system.units import format_bytes

_MOST_FREE_SHARE = 1.05  # of a card, for --free. A judgement: a "24 GB" card has a little less than its name says

CUDA = CudaEngine()
VIRTUAL = VirtualEngine()
PORTABLE = PortableEngine()
BY_NAME = {engine.name: engine for engine in (CUDA, VIRTUAL, PORTABLE)}


@dataclass(frozen=True)
class Choice:
    """An engine with its card: a simulated `card`, or a real one's `index` and an optional cap."""

    engine: Engine
    card: Card | None = None  # a simulated one
    index: int = 0
    cap_bytes: int | None = None
    assumed: bool = False  # the user named no card and no size, so this is the default one
    notes: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()  # of simulated cards and ranks: set them before `insert`

    def device(self, card: Card, other_processes: tuple[Process, ...] = ()) -> Device:
        return Device(
            name=card.name,
            total_bytes=card.total_bytes,
            usable_bytes=card.usable_bytes,
            other_processes_bytes=card.other_processes_bytes,
            context_bytes=card.context_bytes,
            compute_capability=card.capability_text,
            index=self.index if self.engine.is_real else None,
            assumed=self.assumed,
            other_processes=other_processes,
        )

    def device_as_found(self, real: RealCard | None, index: int) -> Device:
        """The device that the job turned out to use. A script may have chosen another card than the first."""
        if self.card or not real:
            assert self.card
            return self.device(self.card)
        return dataclasses.replace(self, index=index).device(capped(real.card, self.cap_bytes), real.other_processes)


def choose(options: Options) -> Choice:
    """Take a real card if one is asked for, or if nothing is and torch can use one. Otherwise simulate a card."""
    asked = BY_NAME.get(options.engine or "")
    gpu = options.gpu
    if options.memory_bytes == 0 or options.free_bytes == 0:
        raise UsageError("--memory and --free must be more than 0. Write them like 6GiB.")
    real = re.fullmatch(r"cuda(?::(\d{1,3}))?|(\d)", (gpu or "").strip().lower())
    if gpu and asked and bool(real) != asked.is_real:
        raise UsageError(
            f"--gpu {gpu} and --engine {asked.name} disagree: cuda:N is real, and a name is simulated. Drop one."
        )
    if real or asked is CUDA or (not gpu and not asked and not CUDA.obstacle()):
        if options.gpus or options.ranks:
            raise UsageError(
                "--gpus and --ranks simulate their cards, so name one, such as with --gpu 'A100 80GB'. "
                "On real cards, drop them: every card that the script uses is watched."
            )
        cap_bytes = min(filter(None, (options.memory_bytes, options.free_bytes)), default=None)
        index = int(real[1] or real[2] or 0) if real else 0
        return Choice(CUDA, index=index, cap_bytes=cap_bytes)
    return _choose_simulated(options, asked)


def _choose_simulated(options: Options, asked: Engine | None) -> Choice:
    gpu = options.gpu
    has_cpu_torch = not (gpu or asked or build.torch_cuda_version() or build.is_rocm())
    unusable_card = nvml.card_at(0) if has_cpu_torch else None
    if unusable_card:
        return Choice(PORTABLE, _resized(unusable_card, options), notes=(troubles.CPU_TORCH,))
    card = _resized(find_card(gpu or DEFAULT_CARD), options)
    if options.memory_bytes and not gpu:
        card = dataclasses.replace(card, name="simulated card")
    engine, notes = _simulator(asked)
    if card.is_estimate and not options.memory_bytes:
        notes += (f"The {card.name}'s size is an estimate, from cards like it. If you know it, give it with --memory.",)
    if options.ranks and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("--ranks needs no launcher. Drop torchrun, or drop --ranks.")
    is_assumed = not gpu and not options.memory_bytes
    return Choice(engine, card, assumed=is_assumed, notes=notes, variables=_variables(options))


def _variables(options: Options) -> tuple[tuple[str, str], ...]:
    if "LOCAL_RANK" in os.environ and not options.ranks:  # each rank has an oomdoc of its own, and so all of them run
        return tuple(ranks.card_variables(options.gpus).items()) if options.gpus else ()
    return tuple(ranks.variables(options.gpus, options.ranks).items())


def twin_of(choice: Choice, options: Options, obstacle: str, real: RealCard | None) -> Choice:
    """A simulated card in place of a real one that torch cannot use, for the reason in `obstacle`."""
    card = real.card if real else nvml.card_at(choice.index)
    if not card or options.engine == CUDA.name:
        raise MeasureError(f"{obstacle}\nMeanwhile, simulate a card with --gpu NAME.")
    engine, notes = _simulator(None)
    why = f"{obstacle} So nothing ran on it: these figures are for a simulated {card.name} with no other job."
    return Choice(engine, _resized(card, options), notes=(why, *notes), variables=_variables(options))


def _simulator(asked: Engine | None) -> tuple[Engine, tuple[str, ...]]:
    """The simulating engine to use, and the report's notes on that choice."""
    obstacle = VIRTUAL.obstacle()
    if obstacle and asked is VIRTUAL:
        raise MeasureError(obstacle)
    if obstacle:
        return PORTABLE, (obstacle,)
    if asked is PORTABLE:
        return PORTABLE, ("For a closer figure, drop --engine portable: the virtual GPU works here.",)
    return VIRTUAL, ()


def _resized(card: Card, options: Options) -> Card:
    """The card with --memory and --free applied."""
    if options.memory_bytes:
        card = dataclasses.replace(card, total_bytes=options.memory_bytes)
    if free_bytes := options.free_bytes:
        if free_bytes > _MOST_FREE_SHARE * card.total_bytes:
            raise UsageError(
                f"--free {format_bytes(free_bytes)} is more than the card's {format_bytes(card.total_bytes)}. "
                "Lower it, or name a larger card with --gpu."
            )
        card = dataclasses.replace(card, other_processes_bytes=max(0, card.total_bytes - free_bytes))
    if not card.usable_bytes:
        raise UsageError(
            f"That leaves nothing for tensors: CUDA itself takes {format_bytes(card.context_bytes)}. "
            "Check the unit of --memory or --free."
        )
    return card
