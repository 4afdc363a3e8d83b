"""A script's ceilings: searched where trials are cheap, and confirmed on a real card in at most two."""

import dataclasses
from concurrent.futures import Executor

from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.record.schema import Ceilings
from oomdoc.search.bisection import SEARCH
from oomdoc.search.ceilings import largest_batch, largest_size, safe_batch
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.verdict import clear_batch
from oomdoc.trials.outcome import CRASH, DISTURBED, MEMORY, TIMEOUT, Outcome
from oomdoc.trials.runner import Runner

DATA = "data"  # a limit: one batch holds every sample
_TOLERANCE = 0.03


def find_script_ceilings(
    devices: Devices, options: ScriptOptions, plan: Plan, measurement: Measurement, pool: Executor
) -> tuple[Ceilings | None, list[str]]:
    """With notes."""
    assert plan.script
    runner, notes = devices.search_runner, devices.search_notes()
    if not runner or not (options.batch or options.size):
        return None, notes
    bases = runner.on_card_and_whole(options)
    sizing = pool.submit(largest_size, runner, options, *bases) if options.size else None
    ceilings = _batches(runner, options, bases, plan.script.largest_batch) if options.batch else Ceilings()
    ceilings = dataclasses.replace(
        ceilings, engine=runner.engine.name if runner is not devices.verdict_runner else None
    )
    if devices.confirm_runner and ceilings.batch:
        ceilings, remarks = _confirmed(devices.confirm_runner, options, ceilings)
        notes += remarks
    if size := sizing.result() if sizing else None:
        ceilings = dataclasses.replace(ceilings, size=size.size, size_limit=size.limit, size_multiple=size.multiple)
    return dataclasses.replace(ceilings, tried=runner.points_for(options)), notes


def _batches(runner: Runner, options: ScriptOptions, bases: tuple[Outcome, Outcome], most: int | None) -> Ceilings:
    """A batch that fits by the cache's luck, above a safe one that does not, is no ceiling."""
    found = largest_batch(runner, options, *bases, tolerance=_TOLERANCE, most=most)
    limit = DATA if found.limit == SEARCH and most and (found.value or 0) >= most else found.limit
    batch = safe = found.value or 0
    if batch and limit == MEMORY:
        safe = safe_batch(batch)
        if not runner.is_real and not runner.run(dataclasses.replace(options, batch=safe)).fits:
            lower = dataclasses.replace(options, batch=safe)
            return _batches(runner, lower, runner.on_card_and_whole(lower), safe)
        if not runner.is_real:
            safe = clear_batch(runner, options, batch) or 0
    return Ceilings(batch=batch, safe_batch=safe or None, batch_limit=limit)


def _confirmed(real: Runner, options: ScriptOptions, ceilings: Ceilings) -> tuple[Ceilings, list[str]]:
    batch, safe = ceilings.batch, ceilings.safe_batch
    outcome = real.run(dataclasses.replace(options, batch=batch))
    if outcome.fits or outcome.kind == DISTURBED:
        return dataclasses.replace(ceilings, confirmed=outcome.fits or None), []
    if outcome.kind in (TIMEOUT, CRASH):
        return ceilings, ["A trial on the real card was too slow or died, so the largest batch was not confirmed."]
    if safe and safe != batch and real.run(dataclasses.replace(options, batch=safe)).fits:
        note = f"Batch {batch} fitted the virtual GPU but not the real card, where {safe} did."
        return dataclasses.replace(ceilings, batch=safe, safe_batch=safe_batch(safe), confirmed=True), [note]
    note = f"The real card ran out at batch {safe or batch}, which fitted the virtual GPU. Try a lower --batch."
    return dataclasses.replace(ceilings, safe_batch=None, confirmed=False), [note]
