"""From suspects to causes: test each, keep those that matter, and rank them by what they save."""

import dataclasses
from typing import NamedTuple

from oomdoc.findings.experiment import Experiment
from oomdoc.findings.largest_holder import largest_holder
from oomdoc.findings.suspect import NOTABLE_SHARE, Suspect
from oomdoc.record.schema import REPLAY, TRIAL, Finding
from oomdoc.trace.uncertainty import SMALLER_CARD_SHARE
from oomdoc.watcher.case import Case

# Savings that are this near count as equal, since a replay is not exact. The more particular suspect then leads.
_EQUAL_SAVING_SHARE = 0.9
# Of the tensors. Where the job's future is unknown, freeing any memory at all gets it past one request. A judgement.
_SUSPICIOUS_SHARE = 0.1


class _Verdict(NamedTuple):
    saved_bytes: int
    is_enough: bool
    proof: str | None


def weighed(suspects: list[Suspect], case: Case) -> list[Finding]:
    """The suspects that matter, as findings. For a job that ran out, the largest holder stands in for what is left.

    `suspects` are in order from the most particular.
    """
    if not case.trace:
        return [suspect.finding for suspect in suspects if suspect.is_waste]
    return _Weighing(suspects, case).findings()


class _Weighing:
    """Tests every suspect as it is made. `weighed` makes one, and calls `findings` once."""

    def __init__(self, suspects: list[Suspect], case: Case) -> None:
        assert case.trace
        self._case = case
        whole = Experiment(case.whole.trace, case.usable_bytes) if case.whole and case.whole.trace else None
        self._experiment = whole if whole and whole.runs_out else Experiment(case.trace, case.usable_bytes)
        self._is_proof = self._experiment is whole or not case.ran_out
        self._verdicts = {suspect: self._verdict_on(suspect, suspects) for suspect in suspects}

    def findings(self) -> list[Finding]:
        distinct = self._distinct()
        if not self._case.ran_out:
            return [self._finding(suspect, is_cause=False) for suspect in self._by_saving(distinct)]
        causes = [suspect for suspect in distinct if self._had_a_part(suspect)]
        if not self._are_enough(causes) and self._are_enough(distinct):
            causes = distinct
        found = [self._finding(suspect, is_cause=True) for suspect in self._by_saving(causes)]
        if not self._are_enough(causes):
            found = self._with_holder(found, distinct)
        elif self._only_just_fits(causes):
            found.append(largest_holder(self._case, self._experiment.trace, self._experiment, self._is_proof))
        aside = self._by_saving([suspect for suspect in distinct if suspect not in causes])
        return [*found, *(self._as_caution(suspect) for suspect in aside)]

    def _verdict_on(self, suspect: Suspect, suspects: list[Suspect]) -> _Verdict:
        """By a trial of its cure if there was one, and else by a replay."""
        saved_bytes = self._experiment.result([suspect]).saved_bytes
        for trial in self._case.trials.cures if self._case.trials else ():
            if [other for other in suspects if other.finding.kind in trial.kinds] == [suspect]:
                return _Verdict(saved_bytes if trial.saved_bytes is None else trial.saved_bytes, trial.fits, TRIAL)
        is_enough = self._case.ran_out and self._fits_without([suspect])
        return _Verdict(saved_bytes, is_enough, REPLAY if self._is_proof else None)

    def _fits_without(self, suspects: list[Suspect]) -> bool:
        saved_bytes, fits = self._experiment.result(suspects)
        if self._is_proof or not fits:
            return fits
        need_bytes = self._experiment.trace.peak_bytes
        is_back_to_usual = self._experiment.runs_out and need_bytes - saved_bytes <= self._case.seen.earlier_peak_bytes
        is_waste = all(suspect.is_waste for suspect in suspects)
        return saved_bytes >= _SUSPICIOUS_SHARE * need_bytes or (is_back_to_usual and is_waste and saved_bytes > 0)

    def _are_enough(self, suspects: list[Suspect]) -> bool:
        is_one_enough = any(self._verdicts[suspect].is_enough for suspect in suspects)
        return is_one_enough or (len(suspects) > 1 and self._fits_without(suspects))

    def _only_just_fits(self, causes: list[Suspect]) -> bool:
        """Whether the job has no fault, and would be at the card's limit even with these cured."""
        if any(suspect.is_waste or suspect.room_bytes for suspect in causes):
            return False
        return self._experiment.without(causes).peak_bytes > SMALLER_CARD_SHARE * self._case.usable_bytes

    def _distinct(self) -> list[Suspect]:
        """Drop what is harmless, and each suspect whose memory is mostly that of a more particular one."""
        kept: list[Suspect] = []
        for suspect, verdict in self._verdicts.items():
            if not (suspect.is_waste or verdict.is_enough):
                continue
            is_own = 2 * self._experiment.freed_bytes(suspect, after=kept) >= self._experiment.freed_bytes(suspect)
            if is_own or (verdict.is_enough and not self._are_enough(kept)):
                kept.append(suspect)
        return kept

    def _had_a_part(self, suspect: Suspect) -> bool:
        """Whether it counted at the failure, and not only in what was still to come."""
        return self._verdicts[suspect].is_enough or self._experiment.saved_share_at_overflow(suspect) >= NOTABLE_SHARE

    def _by_saving(self, suspects: list[Suspect]) -> list[Suspect]:
        """Those that are enough alone come first, and within each group those that save most."""
        waiting = {suspect: self._verdicts[suspect] for suspect in suspects}
        ranked = []
        while waiting:
            best = max(waiting.values(), key=lambda verdict: (verdict.is_enough, verdict.saved_bytes))
            least_bytes = min(best.saved_bytes, _EQUAL_SAVING_SHARE * best.saved_bytes)
            alike = (one for one, verdict in waiting.items() if verdict.is_enough == best.is_enough)
            ranked.append(next(one for one in alike if waiting[one].saved_bytes >= least_bytes))
            del waiting[ranked[-1]]
        return ranked

    def _with_holder(self, found: list[Finding], suspects: list[Suspect]) -> list[Finding]:
        """Add the largest holder of what is left, ranked by how much the job then still lacks."""
        left = self._experiment.without(suspects)
        if found and self._experiment.fits(left):  # so the trial of a cure failed, and the fixes show by how much
            return found
        holder = largest_holder(self._case, left, self._experiment, self._is_proof)
        lacking_bytes = left.peak_bytes - self._case.usable_bytes
        larger = [finding for finding in found if (finding.saved_bytes or 0) >= lacking_bytes]
        return [*larger, holder, *found[len(larger) :]] if larger == found[: len(larger)] else [*found, holder]

    def _finding(self, suspect: Suspect, is_cause: bool) -> Finding:
        verdict = self._verdicts[suspect]
        return dataclasses.replace(
            suspect.finding,
            proof=verdict.proof,
            saved_bytes=verdict.saved_bytes,
            is_enough=verdict.is_enough if is_cause and verdict.proof else None,
            is_suspicion=is_cause and not verdict.proof,
            caution=suspect.finding.caution and not is_cause,
        )

    def _as_caution(self, suspect: Suspect) -> Finding:
        reworded = suspect.as_caution or suspect.finding
        verdict = self._verdicts[suspect]
        return dataclasses.replace(reworded, proof=verdict.proof, saved_bytes=verdict.saved_bytes, caution=True)
