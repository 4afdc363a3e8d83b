"""Looks for a needless graph before a backward, and clears the weights that the script then steps by hand."""

import dataclasses
import weakref
from collections.abc import Callable

import torch

from oomdoc.watcher.holders import graphs
from oomdoc.watcher.holders.references import Reach
from oomdoc.watcher.observations import MIN_NEEDLESS_BYTES, NeedlessGraph
from oomdoc.watcher.steps.models_in_use import ModelsInUse
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.usage import UsageTracker
from oomdoc.watcher.weights import optimized_weights

_LARGER_GRAPH = 1.2  # times the memory at the last search, for another. Chosen so that equal steps pay for one
_FOLLOWED_STEPS = 2  # an update by hand may come after the optimizer's, and so in what counts as the next step


class NeedlessWatch:
    """Finds a graph that leads only to weights which nothing trains, and puts it in the observations.

    `Watcher` makes one. It calls `before_backward` whenever this `is_due`, and `after_backward` while it
    `is_following`. It calls `name_holders` at each look, `examine` at a failure, and `review` and `stop` at the end.
    """

    def __init__(
        self, tracker: StepTracker, models: ModelsInUse, addresses_of: Callable[[torch.Tensor], list[int]]
    ) -> None:
        self._tracker = tracker
        self._models = models
        self._addresses_of = addresses_of
        self._seen = tracker.seen
        self._unused: graphs.Weights = []
        self._stepped_by_hand: graphs.Weights = []
        self._largest_graph_bytes = 0
        self._last_followed_step = 0
        self._usage: UsageTracker | None = None
        # Each unused weight after the last backward, with its addresses and those of its gradient.
        self._followed: list[tuple[weakref.ref[torch.Tensor], list[int], list[int]]] = []

    @property
    def is_following(self) -> bool:
        return self._usage is not None

    def stop(self) -> None:
        if self._usage:
            self._usage.stop()
        self._usage = None
        self._followed = []

    def is_due(self, allocated_bytes: int) -> bool:
        return self.is_following or allocated_bytes > _LARGER_GRAPH * self._largest_graph_bytes

    def before_backward(self, losses: list[torch.Tensor], allocated_bytes: int) -> None:
        self.review()
        if self._seen.training_steps >= self._last_followed_step:
            self.stop()
        if allocated_bytes > _LARGER_GRAPH * self._largest_graph_bytes:
            self._largest_graph_bytes = allocated_bytes
            graph = self.examine(losses, is_whole=True)
            if graph and graph.bytes >= MIN_NEEDLESS_BYTES:
                self._usage = self._usage or UsageTracker(self._addresses_of)
                self._last_followed_step = self._seen.training_steps + _FOLLOWED_STEPS

    def after_backward(self) -> None:
        assert self._usage
        self._usage.touched.clear()
        self._usage.written.clear()
        self._followed = []
        for reference in self._unused:
            weight = reference()
            if weight is not None and weight.grad is not None:
                self._followed.append((reference, self._addresses_of(weight), self._addresses_of(weight.grad)))

    def review(self) -> None:
        """Withdraw the graph if the script has stepped any of its weights by hand.

        A weight was stepped if it changed and its gradient was read. Averaging does one, and clipping the other.
        """
        followed = self._followed
        self._followed = []
        stepped = []
        for reference, addresses, gradient_addresses in followed:
            weight = reference()
            if weight is None or not self._usage or not self._usage.touched.intersection(gradient_addresses):
                continue
            if self._usage.written.intersection(addresses) or self._addresses_of(weight) != addresses:
                stepped.append(reference)
        if stepped:
            self._stepped_by_hand += stepped
            self._seen.needless_graph = None
            self._unused = []
            self._largest_graph_bytes = 0

    def examine(self, results: list[torch.Tensor], is_whole: bool) -> NeedlessGraph | None:
        """Search behind `results` for a needless graph. Note it and return it if it is the largest so far."""

        def find() -> tuple[NeedlessGraph, graphs.Weights] | None:
            calls = list(self._models.recent_calls)
            return graphs.needless_graph(results, self._trained_weights(), calls, self._addresses_of, is_whole)

        known = self._seen.needless_graph
        found = find()
        if found and self._tracker.find_optimizers():  # one that has not stepped yet may have those weights
            found = find()
        if not found or (known and found[0].bytes <= known.bytes):
            return None
        self._seen.needless_graph, self._unused = found
        return self._seen.needless_graph

    def name_holders(self, reach: Reach) -> None:
        graph = self._seen.needless_graph
        if graph and not graph.holders:
            links = {id(tensor): link for tensor, link in reach.tensors}
            names = graphs.names_of(self._unused, links, self._trained_weights())
            self._seen.needless_graph = dataclasses.replace(graph, holders=names)

    def _trained_weights(self) -> dict[int, torch.Tensor]:
        weights = (reference() for reference in self._stepped_by_hand)
        by_hand = {id(weight): weight for weight in weights if weight is not None}
        return optimized_weights(self._tracker.optimizers) | by_hand
