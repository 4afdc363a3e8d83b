"""Which branches that could use the GPU were not taken, and whether the whole job might take them. Needs no torch."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oomdoc.jobs.shortening.numbers import Round, is_traced_in
from oomdoc.jobs.tracing import hooks
from oomdoc.record.schema import Unseen
from oomdoc.system import frames


@dataclass
class _Clause:
    """What one clause of a test has been. A loop is known here by the object that `Round.loop` has for it."""

    outcomes: set[bool] = field(default_factory=set)
    operands: dict[int, tuple[Any, list[Round]]] = field(default_factory=dict)  # each one's last value, and when
    has_varied: bool = False
    varied_in: set[object] = field(default_factory=set)  # the loops from whose one round to the next it did
    unforeseen_in: set[object] = field(default_factory=set)  # those of them whose counters did not account for that


class Branches:
    """Notes what the user's `if` statements compare, and which of their arms run.

    A trial of a script makes one, as does `run --steps`, and sets it as the follower in hooks.py. `unseen` is asked at
    the end. A test whose operands never change is a setting, and its other arm is simply switched off.
    """

    def __init__(self, live_rounds: Callable[[], list[Round]] = list) -> None:
        self._live_rounds = live_rounds
        self._clauses: dict[int, dict[int, _Clause]] = defaultdict(lambda: defaultdict(_Clause))
        self._taken: dict[int, set[bool]] = defaultdict(set)

    def on_operand(self, branch: int, clause: int, position: int, value: Any) -> None:
        if not issubclass(type(value), int | float) or self._is_covered(branch):
            return
        known = self._clauses[branch][clause]
        rounds = self._live_rounds()
        number = value.real  # a plain one, so that comparing it is not taken for the job's doing
        last_number, last_rounds = known.operands.get(position, (number, rounds))
        known.operands[position] = (number, rounds)
        if number == last_number:
            return
        known.has_varied = True
        for now in rounds:
            if any(then.pass_id == now.pass_id and then is not now for then in last_rounds):
                known.varied_in.add(now.loop)
                if now.is_listening and not is_traced_in(value, now):
                    known.unforeseen_in.add(now.loop)

    def on_clause(self, branch: int, clause: int, value: Any) -> None:
        if self._is_covered(branch):
            return
        known = self._clauses[branch][clause]
        if value is None or issubclass(type(value), int | float | str | list | tuple | dict):
            known.outcomes.add(bool(getattr(value, "real", value)))
        else:  # asking a tensor for its truth would be a read of its own
            known.outcomes.update((True, False))

    def on_arm(self, branch: int, outcome: bool) -> None:
        self._taken[branch].add(outcome)

    def unseen(self, shortened_loops: set[object] | None) -> list[Unseen]:
        """The arms that did not run and yet might. With None for the loops, the job was stopped before its end."""
        found = []
        for branch, clauses in self._clauses.items():
            site = hooks.branch_sites[branch]
            for outcome, (line, call) in site.arms.items():
                if outcome not in self._taken[branch] and _might_be(outcome, site, clauses, shortened_loops):
                    found.append(Unseen(call, frames.shown_path(site.file), line))
        return found

    def _is_covered(self, branch: int) -> bool:
        return len(self._taken[branch]) == len(hooks.branch_sites[branch].arms)


def _might_be(outcome: bool, site: hooks.BranchSite, clauses: dict[int, _Clause], loops: set[object] | None) -> bool:
    """Whether the test could have this outcome at some moment that was not run."""
    is_open = False  # some clause is not known at every moment
    possible = []
    for index, by_chance in enumerate(site.by_chance):
        clause = clauses.get(index)
        if not clause:  # an earlier one always decided
            possible.append(site.needs_all == outcome)
            continue
        has_varied = clause.has_varied if loops is None else bool(clause.varied_in & loops)
        is_unforeseen = clause.has_varied if loops is None else bool(clause.unforeseen_in & loops)
        is_open = is_open or by_chance or has_varied
        possible.append(by_chance or is_unforeseen or outcome in clause.outcomes)
    return is_open and (all(possible) if site.needs_all == outcome else any(possible))
