"""Find inputs that a model accepts, by trying the likeliest on a small batch and learning from each failure."""

import dataclasses
import heapq
import itertools
import re
from collections.abc import Iterator, Sequence

from torch import nn

from oomdoc.jobs.model.inputs.attempts import Attempt, Trier
from oomdoc.jobs.model.inputs.candidates import Candidates, is_lengths, is_mask
from oomdoc.jobs.model.inputs.graphs import with_structure
from oomdoc.jobs.model.inputs.sizes import Resizer
from oomdoc.jobs.plan import BATCH, InputSpec, Plan, Size
from oomdoc.system.errors import UsageError, with_hint
from oomdoc.system.units import format_shape

_MAX_ATTEMPTS = 150
_MAX_RESIZED = 4
_UNSUSPECTED_COST = 20  # of changing an input that the failure did not depend on
_CAPTION_LENGTH = 64
_MAX_COLUMNS = 64

Specs = tuple[InputSpec, ...]


class Guesser:
    def __init__(self, trier: Trier, size: Size | None, examples: Sequence[Size], kind: type[Candidates]) -> None:
        self._trier, self._given_size = trier, size
        self._candidates = kind(trier.model, size, examples)
        self._resizer = Resizer(trier, size, examples)

    def guess(self, layouts: Sequence[Plan]) -> Plan:
        """The first plan that runs. A layout is a plan whose inputs have only their names."""
        failures: list[Attempt] = []
        for layout in layouts:
            if found := self._search(layout, failures):
                return self._as_meant(found).plan
        if not failures:
            raise UsageError(
                f"--size {format_shape(self._given_size or ())} has more sides than this model's input seems to. "
                "Give fewer, or state the shape with --input."
            )
        best = max(failures, key=lambda attempt: (attempt.progress, _mixes_devices(attempt)))
        assert best.error
        if _mixes_devices(best):
            raise with_hint(best.error, "The model makes a tensor on the CPU. Give that tensor its input's device.")
        shapes = ", ".join(map(str, best.plan.inputs))
        raise with_hint(
            best.error,
            f"oomdoc guessed the input ({shapes}). If that is wrong, state it with --input or build_batch().",
        )

    def confirm(self, stated: Plan) -> Plan:
        """The plan for inputs that the user stated."""
        tables = [each for each in self._trier.model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        limit = max((each.num_embeddings for each in tables), default=1)
        specs = tuple(dataclasses.replace(_as_named(spec), limit=limit) for spec in with_structure(stated.inputs))
        attempt = self._trier.attempt(self._sized(stated, specs))
        if attempt.error or attempt.folded_rows:
            attempt = self._resizer.resized(attempt) or attempt
        if attempt.error:
            raise with_hint(attempt.error, f"The input was {', '.join(map(str, specs))}. Check --input.")
        # What no embedding reads is a label or a mask: class 0 is always in range, and ones hide nothing.
        specs = tuple(
            spec
            if at in attempt.table_sizes or "int" not in spec.dtype or spec.fill != "random"
            else dataclasses.replace(spec, fill="ones" if is_mask(spec.name or "") and tables else "zeros")
            for at, spec in enumerate(attempt.plan.inputs)
        )
        return dataclasses.replace(attempt.plan, inputs=specs)

    def _search(self, layout: Plan, failures: list[Attempt]) -> Attempt | None:
        """Go on from whichever attempt got furthest, with the likeliest change to the inputs that it failed on."""
        choices = self._candidates.for_names([spec.name or "" for spec in layout.inputs])
        queue, order = [(0, 0, 0, tuple(each[0] for each in choices))], itertools.count(1)
        tried: dict[Specs, Attempt] = {}
        resized: list[Attempt] = []
        while queue and len(tried) < _MAX_ATTEMPTS:
            behind, cost, _, specs = heapq.heappop(queue)
            if specs in tried:
                continue
            if not self._suits_given_size(specs):
                changes = list(_alternatives(specs, choices, frozenset())) if not cost else []
            else:
                attempt = tried[specs] = self._trier.attempt(self._sized(layout, specs))
                if not attempt.error:
                    return attempt
                failures.append(attempt)
                corrections = list(self._corrections(specs, attempt))
                is_furthest = attempt.progress > max((each.progress for each in resized), default=0)
                if is_furthest and not corrections and _may_be_the_size(attempt):
                    resized.append(attempt)
                    if found := self._resizer.resized(attempt):
                        return found
                behind = -attempt.progress
                changes = [*((0, each) for each in corrections), *_alternatives(specs, choices, attempt.suspects)]
            for extra, changed in changes:
                heapq.heappush(queue, (behind, cost + extra, next(order), changed))
        # A model may refuse a size before any layer has run, or only in its loss.
        sized = sorted((each for each in tried.values() if each.plan.size), key=lambda each: -each.progress)
        by_error: dict[str, Attempt] = {}
        for each in [*resized, *sized]:
            by_error.setdefault(re.sub(r"\d+", "", str(each.error)), each)
        remaining = [each for each in by_error.values() if not any(each is done for done in resized)]
        return next(filter(None, map(self._resizer.resized, remaining[:_MAX_RESIZED])), None)

    def _corrections(self, specs: Specs, attempt: Attempt) -> Iterator[Specs]:
        """What the layer that failed asks for."""
        if attempt.runs_along_batch:
            yield _transposed(specs)
        raw = sorted(at for at in attempt.raw_inputs if at < len(specs))
        if attempt.layer and len(raw) == 1 and attempt.suspects <= attempt.raw_inputs:
            for spec in self._candidates.for_layer(attempt.layer, specs[raw[0]].name or ""):
                yield _all_as(specs, [at for at in _twins(specs, raw[0]) if at >= raw[0]], spec)
                yield _all_as(specs, raw, spec)
        widths = {at: width for at in raw if (width := specs[at].width)}
        if not attempt.layer or not attempt.widths or not widths:
            return
        # The layer was given our inputs joined to each other or to features, or cut into patches.
        got, wanted = attempt.widths
        total = sum(widths.values()) + wanted - got
        shares = {at: (total + index) // len(widths) for index, at in enumerate(reversed(widths))}
        options = [shares, *({at: width + wanted - got} for at, width in reversed(widths.items()))]
        options += [{at: width * wanted // got} for at, width in widths.items() if got and width * wanted % got == 0]
        for option in options:
            if all(0 < width <= wanted for width in option.values()):
                yield _with(specs, {at: specs[at].with_width(width) for at, width in option.items()})

    def _as_meant(self, attempt: Attempt) -> Attempt:
        """An input may run and yet be wrong."""
        plan = attempt.plan
        if attempt.folded_rows and attempt.reshaped_to:
            fixed = dataclasses.replace(plan.inputs[0], dimensions=(BATCH, *attempt.reshaped_to))
            other = self._trier.attempt(self._sized(plan, (fixed, *plan.inputs[1:])))
            if not other.error:
                return other
        if attempt.folded_rows:
            return self._resizer.resized(attempt) or attempt
        if attempt.runs_along_batch:
            other = self._trier.attempt(dataclasses.replace(plan, inputs=_transposed(plan.inputs)))
            if not other.error and not other.runs_along_batch and other.output_has_batch >= attempt.output_has_batch:
                return other
        return self._as_columns(attempt) or attempt

    def _as_columns(self, attempt: Attempt) -> Attempt | None:
        """A model that picks a few columns of its input takes any length, and means a table."""
        plan = attempt.plan
        if len(plan.size or ()) != 1 or not attempt.elements or self._candidates.handles_sequences:
            return None
        narrower = (
            self._trier.attempt(dataclasses.replace(plan, inputs=_with_length(plan.inputs, columns), size=None))
            for columns in range(1, _MAX_COLUMNS + 1)
        )
        found = next((each for each in narrower if not each.error), None)
        is_table = found and found.elements == attempt.elements and found.plan.inputs[0].width != (plan.size or ())[0]
        return found if is_table else None

    def _suits_given_size(self, specs: Specs) -> bool:
        sides = len(self._given_size or ())
        ranks = {0, *(spec.rank for spec in specs if spec.fill == "random")}
        if any(spec.rank not in ranks and spec.fill in ("zeros", "ones") for spec in specs):
            return False  # labels and masks follow an input
        return sides < 2 or max(spec.rank for spec in specs) == sides

    def _sized(self, layout: Plan, specs: Specs) -> Plan:
        rank = max(spec.rank for spec in specs)
        if rank > 1:  # beside an image, a text has a length of its own
            specs = _with_length(specs, _CAPTION_LENGTH)
        return dataclasses.replace(layout, inputs=specs, size=self._resizer.first_size(specs, rank) if rank else None)


def _as_named(spec: InputSpec) -> InputSpec:
    """Sequences of length 0 would take no memory."""
    are_lengths = is_lengths(spec.name or "") and spec.dimensions == (BATCH,) and "int" in spec.dtype
    return dataclasses.replace(spec, fill="lengths") if are_lengths else spec


def _mixes_devices(attempt: Attempt) -> bool:
    """No other input would mend that."""
    return bool(re.search("same device|two devices|other tensors on cpu", str(attempt.error)))


def _may_be_the_size(attempt: Attempt) -> bool:
    suspects = [attempt.plan.inputs[at] for at in attempt.suspects]
    is_one_kind = len({spec.dimensions for spec in suspects}) == 1
    return is_one_kind and all(spec.rank and spec.fill == "random" for spec in suspects)


def _alternatives(
    specs: Specs, choices: list[list[InputSpec]], suspects: frozenset[int]
) -> Iterator[tuple[int, Specs]]:
    """Each change of one input, with its cost. Later inputs come first, since less is known of them."""
    for at in reversed(range(len(specs))):
        twins = _twins(specs, at)
        for rank, spec in enumerate(choices[at], 1):
            cost = rank + _UNSUSPECTED_COST if suspects and at not in suspects else rank
            if at == twins[0] and len(twins) > 1:
                yield cost, _all_as(specs, twins, spec)
            yield cost + (len(twins) > 1), _with(specs, {at: spec})


def _twins(specs: Specs, at: int) -> list[int]:
    """Inputs that are alike, as a Siamese network's are, tend to be wrong together."""
    return [other for other, spec in enumerate(specs) if spec.is_like(specs[at])]


def _all_as(specs: Specs, positions: list[int], spec: InputSpec) -> Specs:
    return _with(specs, {at: dataclasses.replace(spec, name=specs[at].name) for at in positions})


def _with(specs: Specs, changes: dict[int, InputSpec]) -> Specs:
    return tuple(changes.get(at, spec) for at, spec in enumerate(specs))


def _with_length(specs: Specs, length: int) -> Specs:
    return tuple(
        dataclasses.replace(spec, dimensions=tuple(length if each == "L" else each for each in spec.dimensions))
        for spec in specs
    )


def _transposed(specs: Specs) -> Specs:
    """Batch first for sequence first, or the reverse. Padding masks have the batch first either way."""
    return tuple(
        dataclasses.replace(spec, dimensions=(*spec.dimensions[1::-1], *spec.dimensions[2:]))
        if set(spec.dimensions[:2]) == {BATCH, "L"} and not is_mask(spec.name or "")
        else spec
        for spec in specs
    )
