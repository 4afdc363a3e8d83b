"""The same job on each further card that `--gpu` names."""

import copy
import dataclasses
from concurrent.futures import Executor, ThreadPoolExecutor

from oomdoc.fixes.fix import FixContext
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import DEFAULT_CARD, Card, find_card, suggested_cards
from oomdoc.record.options import Options
from oomdoc.record.schema import CardCeiling, Ceilings
from oomdoc.search.ceilings import largest_batch
from oomdoc.search.choosing_fixes import FixChooser
from oomdoc.search.need import taken_bytes
from oomdoc.search.verdict import is_narrow
from oomdoc.system.errors import UsageError
from oomdoc.trials.runner import Runner

_TOLERANCE = 0.04  # of the largest batch
_CARDS_AT_ONCE = 6


def split_cards(options: Options) -> tuple[Options, tuple[Card, ...]]:
    """The options for the first card alone, and the further cards."""
    names = [name.strip() for name in (options.gpu or "").split(",") if name.strip()]
    if "," not in (options.gpu or "") and [name.lower() for name in names] != ["all"]:
        return options, ()
    if options.memory_bytes or options.free_bytes:
        raise UsageError("--memory and --free describe one card. Drop them, or give --gpu one name.")
    if not names or any(name.lower().startswith("cuda") for name in names):
        raise UsageError(f"--gpu {options.gpu} is no list of simulated cards. Write it like T4,4090,H100, or `all`.")
    everything = suggested_cards()
    first = find_card(DEFAULT_CARD if names[0].lower() == "all" else names[0])
    named = (card for name in names for card in (everything if name.lower() == "all" else [find_card(name)]))
    return dataclasses.replace(options, gpu=first.name), tuple(card for card in dict.fromkeys(named) if card != first)


def with_cards(
    ceilings: Ceilings | None, runner: Runner, options: Options, plan: Plan, cards: tuple[Card, ...], pool: Executor
) -> Ceilings:
    # Threads of their own, since each waits for others in `pool`.
    with ThreadPoolExecutor(_CARDS_AT_ONCE) as rows:
        others = tuple(rows.map(lambda card: _row(_on(runner, card), options, plan, pool), cards))
    return dataclasses.replace(ceilings or Ceilings(), other_cards=others)


def _on(runner: Runner, card: Card) -> Runner:
    """It shares the worker, and the trials that have been run."""
    other = copy.copy(runner)
    other.card, other.tried = card, []
    return other


def _row(runner: Runner, options: Options, plan: Plan, pool: Executor) -> CardCeiling:
    card = runner.card
    on_card, whole = runner.on_card_and_whole(options)
    batch = largest_batch(runner, options, on_card, whole, tolerance=_TOLERANCE).value or 0 if options.search else None
    fix = None
    if options.fixes and not on_card.fits:
        context = FixContext(dataclasses.replace(options, search=False), plan, card, whole)
        fix = FixChooser(runner, context, False, pool).mildest_fix()
    return CardCeiling(
        name=card.name,
        total_bytes=card.total_bytes,
        batch=batch,
        fits=on_card.fits,
        device_bytes=taken_bytes(runner, options) if whole.fits else None,
        fix=fix,
        close_call=is_narrow(runner, options, on_card),
    )
