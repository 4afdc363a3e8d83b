"""Run the searches on a devices's devices, and put their answers in the record's terms."""

from concurrent.futures import Executor

from oomdoc.jobs.plan import Size
from oomdoc.record.cards import COMMON_CARDS, find_card
from oomdoc.record.options import Options
from oomdoc.record.schema import CardCeiling, Ceilings
from oomdoc.search.bisection import SEARCH, Ceiling
from oomdoc.search.ceilings import largest_batch, largest_size, safe_batch
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.verdict import clear_batch
from oomdoc.trials.outcome import MEMORY
from oomdoc.trials.runner import Runner

_OTHER_CARD_TOLERANCE = 0.04


def find_ceilings(devices: Devices, options: Options, measurement: Measurement, pool: Executor) -> Ceilings | None:
    runner = devices.search_runner
    if not runner:
        return None
    bases = runner.on_card_and_whole(options)
    sizing = pool.submit(largest_size, runner, options, *bases) if options.size else None
    names = COMMON_CARDS if devices.choice.assumed and not options.compile else ()  # each trial would compile
    others = [pool.submit(_ceiling_on, name, runner, options, measurement) for name in names]
    batch, size = largest_batch(runner, options, *bases), sizing.result() if sizing else None
    checker = devices.verdict_runner
    if real := devices.confirm_runner:
        bases = measurement.on_card, measurement.need
        real_batch = largest_batch(real, options, *bases, seed=batch.value or 1)
        real_size = size and largest_size(real, options, *bases, seed=size)
        keeps_batch = real_batch.limit == SEARCH != batch.limit and _stands(real, options, batch=batch.value)
        keeps_size = bool(size and real_size and real_size.limit == SEARCH != size.limit) and _stands(
            real, options, size=size.size if size else None
        )
        batch, size = batch if keeps_batch else real_batch, size if keeps_size else real_size
        if keeps_batch or keeps_size:
            which = " and ".join(name for name, keeps in (("batch", keeps_batch), ("size", keeps_size)) if keeps)
            devices.notes.append(
                f"A trial on the real card was too slow or died, so the largest {which} was not confirmed."
            )
            checker = runner if keeps_batch else real
        elif real.trials:  # else all were hopeless
            runner = real
    safe = _safe_batch(checker, runner, options, batch)
    return Ceilings(
        batch=batch.value or 0,
        size=size.size if size else None,
        safe_batch=safe,
        batch_limit=batch.limit,
        size_limit=size.limit if size else None,
        size_multiple=size.multiple if size else None,
        engine=runner.engine.name if runner is not devices.verdict_runner else None,
        other_cards=tuple(each.result() for each in others),
        tried=runner.points_for(options),
    )


def _stands(real: Runner, options: Options, batch: int | None = None, size: Size | None = None) -> bool:
    """Whether the twin found a ceiling, and nothing that was seen on the real card speaks against it."""
    if real.disturbance or not (batch or size):
        return False
    batch, size = batch or options.batch, size or options.size
    failed = (point for point in real.points_for(options) if point.outcome == MEMORY)
    return not any(point.batch <= (batch or 0) and (point.size or ()) <= (size or ()) for point in failed)


def _ceiling_on(name: str, runner: Runner, options: Options, measurement: Measurement) -> CardCeiling:
    card = find_card(name)
    ceiling = largest_batch(runner, options, None, measurement.need, card=card, tolerance=_OTHER_CARD_TOLERANCE)
    return CardCeiling(card.name, card.total_bytes, ceiling.value or 0)


def _safe_batch(checker: Runner, searched_on: Runner, options: Options, ceiling: Ceiling) -> int | None:
    if not ceiling.value or ceiling.limit != MEMORY:
        return ceiling.value
    if searched_on.is_real:
        return max(safe_batch(ceiling.value), options.accumulate)
    return clear_batch(checker, options, ceiling.value)
