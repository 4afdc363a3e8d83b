"""Find inputs that a model accepts, by trying the likeliest on a small batch and learning from each failure."""

import dataclasses
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from oomdoc.jobs.model.inputs.attempts import Attempt, Trier
from oomdoc.jobs.model.inputs.candidates import Candidates, is_lengths, is_mask
from oomdoc.jobs.model.inputs.graphs import with_structure
from oomdoc.jobs.model.inputs.sizes import Resizer
from oomdoc.jobs.plan import BATCH, InputSpec, Plan, Size
from oomdoc.system.errors import UsageError, with_hint
from oomdoc.system.units import format_shape

# Judgements, which trade the chance of finding an input against the calls of the model that the search takes.
_MAX_ATTEMPTS = 150  # for one layout
_MAX_RESIZED = 4  # failures that are tried at other sizes, once those attempts are spent
_MAX_COLUMNS = 64  # of a table
_UNSUSPECTED_COST = 20  # of changing an input that the failure did not depend on, in places down its candidates

_CAPTION_LENGTH = 64  # in tokens, beside an image. A judgement, since the model leaves it open

Specs = tuple[InputSpec, ...]


class Guesser:
    """Works out a model's inputs by trying them.

    Planning makes one where no feed or hook builds the batch. It calls `confirm` if the user gave --input, and `guess`
    otherwise.
    """

    def __init__(self, trier: Trier, size: Size | None, examples: Sequence[Size], kind: type[Candidates]) -> None:
        self._trier = trier
        self._given_size = size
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
        """Check the inputs that the user stated, and complete their plan."""
        tables = [layer for layer in self._trier.model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        limit = max((table.num_embeddings for table in tables), default=1)
        specs = tuple(dataclasses.replace(_as_named(spec), limit=limit) for spec in with_structure(stated.inputs))
        attempt = self._trier.attempt(self._sized(stated, specs))
        if attempt.error or attempt.folded_rows:
            attempt = self._resizer.resized(attempt) or attempt
        if attempt.error:
            raise with_hint(attempt.error, f"The input was {', '.join(map(str, specs))}. Check --input.")
        # What no embedding reads is a label or a mask: class 0 is always in range, and ones hide nothing.
        inputs = list(attempt.plan.inputs)
        for position, spec in enumerate(inputs):
            if position not in attempt.table_sizes and "int" in spec.dtype and spec.fill == "random":
                fill = "ones" if is_mask(spec.name or "") and tables else "zeros"
                inputs[position] = dataclasses.replace(spec, fill=fill)
        return dataclasses.replace(attempt.plan, inputs=tuple(inputs))

    def _search(self, layout: Plan, failures: list[Attempt]) -> Attempt | None:
        """Search for inputs of this layout that run, adding each attempt that does not to `failures`.

        It goes on from whichever attempt got furthest, with the likeliest change to the inputs that it failed on.
        """
        choices = self._candidates.for_names([spec.name or "" for spec in layout.inputs])
        likeliest = tuple(candidates[0] for candidates in choices)
        # A heap, ordered by the most layers done, then the least cost of the changes, then the order of arrival.
        queue = [(0, 0, 0, likeliest)]
        order = itertools.count(1)
        tried: dict[Specs, Attempt] = {}
        resized: list[Attempt] = []
        while queue and len(tried) < _MAX_ATTEMPTS:
            minus_progress, cost, _, specs = heapq.heappop(queue)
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
                is_furthest = attempt.progress > max((earlier.progress for earlier in resized), default=0)
                if is_furthest and not corrections and _may_be_the_size(attempt):
                    resized.append(attempt)
                    if found := self._resizer.resized(attempt):
                        return found
                minus_progress = -attempt.progress
                changes = [
                    *((0, corrected) for corrected in corrections),
                    *_alternatives(specs, choices, attempt.suspects),
                ]
            for added_cost, changed in changes:
                heapq.heappush(queue, (minus_progress, cost + added_cost, next(order), changed))
        return self._at_another_size(tried.values(), resized)

    def _at_another_size(self, failures: Iterable[Attempt], resized: list[Attempt]) -> Attempt | None:
        """Try other sizes for one failure of each kind, except the kinds that are among `resized` already.

        A model may refuse a size before any layer has run, or only in its loss.
        """
        sized = [attempt for attempt in failures if attempt.plan.size]
        sized.sort(key=lambda attempt: -attempt.progress)
        by_error: dict[str, Attempt] = {}
        for attempt in [*resized, *sized]:
            by_error.setdefault(re.sub(r"\d+", "", str(attempt.error)), attempt)
        remaining = [attempt for attempt in by_error.values() if not any(attempt is done for done in resized)]
        return next(filter(None, map(self._resizer.resized, remaining[:_MAX_RESIZED])), None)

    def _corrections(self, specs: Specs, attempt: Attempt) -> Iterator[Specs]:
        """Yield the inputs, changed in each way that would suit the layer that failed."""
        if attempt.runs_along_batch:
            yield _transposed(specs)
        raw = sorted(position for position in attempt.raw_inputs if position < len(specs))
        if attempt.layer and len(raw) == 1 and attempt.suspects <= attempt.raw_inputs:
            for spec in self._candidates.for_layer(attempt.layer, specs[raw[0]].name or ""):
                yield _all_as(
                    specs, [position for position in _alike_inputs(specs, raw[0]) if position >= raw[0]], spec
                )
                yield _all_as(specs, raw, spec)
        widths = {}
        for position in raw:
            if width := specs[position].width:
                widths[position] = width
        if not attempt.layer or not attempt.widths or not widths:
            return
        # The layer was given our inputs joined to each other or to features, or cut into patches.
        got, wanted = attempt.widths
        total = sum(widths.values()) + wanted - got
        shares = {position: (total + index) // len(widths) for index, position in enumerate(reversed(widths))}
        options = [shares, *({position: width + wanted - got} for position, width in reversed(widths.items()))]
        options += [
            {position: width * wanted // got} for position, width in widths.items() if got and width * wanted % got == 0
        ]
        for option in options:
            if all(0 < width <= wanted for width in option.values()):
                yield _replaced(
                    specs, {position: specs[position].with_width(width) for position, width in option.items()}
                )

    def _as_meant(self, attempt: Attempt) -> Attempt:
        """Correct inputs that ran and yet are wrong, such as those whose batch was taken for the sequence."""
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
            loses_batch = attempt.output_has_batch and not other.output_has_batch
            if not other.error and not other.runs_along_batch and not loses_batch:
                return other
        return self._as_columns(attempt) or attempt

    def _as_columns(self, attempt: Attempt) -> Attempt | None:
        """Narrow a sequence to a table, if the model takes any length only because it picks a few columns."""
        plan = attempt.plan
        if len(plan.size or ()) != 1 or not attempt.elements or self._candidates.handles_sequences:
            return None
        narrower = (
            self._trier.attempt(dataclasses.replace(plan, inputs=_with_length(plan.inputs, columns), size=None))
            for columns in range(1, _MAX_COLUMNS + 1)
        )
        found = next((narrow for narrow in narrower if not narrow.error), None)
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
    """Fill an input that is named as lengths with real ones. Sequences of length 0 would take no memory."""
    are_lengths = is_lengths(spec.name or "") and spec.dimensions == (BATCH,) and "int" in spec.dtype
    return dataclasses.replace(spec, fill="lengths") if are_lengths else spec


def _mixes_devices(attempt: Attempt) -> bool:
    """Whether it failed on tensors of two devices, which no other input would mend."""
    return bool(re.search("same device|two devices|other tensors on cpu", str(attempt.error)))


def _may_be_the_size(attempt: Attempt) -> bool:
    suspects = [attempt.plan.inputs[position] for position in attempt.suspects]
    is_one_kind = len({spec.dimensions for spec in suspects}) == 1
    return is_one_kind and all(spec.rank and spec.fill == "random" for spec in suspects)


def _alternatives(
    specs: Specs, choices: list[list[InputSpec]], suspects: frozenset[int]
) -> Iterator[tuple[int, Specs]]:
    """Each change of one input, with its cost. Later inputs come first, since less is known of them."""
    for position in reversed(range(len(specs))):
        alike = _alike_inputs(specs, position)
        for rank, spec in enumerate(choices[position], 1):
            cost = rank + _UNSUSPECTED_COST if suspects and position not in suspects else rank
            if len(alike) > 1:
                if position == alike[0]:
                    yield cost, _all_as(specs, alike, spec)
                cost += 1  # changing one of them alone is less likely
            yield cost, _replaced(specs, {position: spec})


def _alike_inputs(specs: Specs, position: int) -> list[int]:
    """The positions of the inputs that are like this one. As in a Siamese network, they tend to be wrong together."""
    return [other for other, spec in enumerate(specs) if spec.is_like(specs[position])]


def _all_as(specs: Specs, positions: list[int], spec: InputSpec) -> Specs:
    return _replaced(specs, {position: dataclasses.replace(spec, name=specs[position].name) for position in positions})


def _replaced(specs: Specs, changes: dict[int, InputSpec]) -> Specs:
    return tuple(changes.get(position, spec) for position, spec in enumerate(specs))


def _with_length(specs: Specs, length: int) -> Specs:
    return tuple(
        dataclasses.replace(spec, dimensions=tuple(length if side == "L" else side for side in spec.dimensions))
        for spec in specs
    )


def _transposed(specs: Specs) -> Specs:
    """Swap the batch and the sequence in each input but the masks, which have the batch first either way."""
    return tuple(
        dataclasses.replace(spec, dimensions=(*spec.dimensions[1::-1], *spec.dimensions[2:]))
        if set(spec.dimensions[:2]) == {BATCH, "L"} and not is_mask(spec.name or "")
        else spec
        for spec in specs
    )
