"""Divides the memory of one moment of a trace among its holders."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from oomdoc.system.frames import Place
from oomdoc.trace.lives import STAND_IN, Life, Trace, bytes_of
from oomdoc.watcher.steps.phases import BACKWARD, FORWARD, OPTIMIZER, SETUP

# The holders that are not a line of code.
STATE, BATCH, KV_CACHE = "state", "batch", "kv_cache"
MIRRORS = "mirrors"  # a category: one tensor for each weight, as an optimizer of the user's own keeps
_MIRRORED_SHARE = 0.9  # of their bytes that must match. A judgement
_WIDTH_RATIOS = (0.5, 1, 2)  # between dtypes
STATE_CATEGORIES = ("parameters", "buffers", "gradients", "optimizer")
RESULT_CATEGORIES = ("activations", "temporaries", "kept")


@dataclass(frozen=True)
class Share:
    holder: str | Place
    lives: list[Life]

    @property
    def bytes(self) -> int:
        return bytes_of(self.lives)

    @property
    def place(self) -> Place:
        """The line that made most of it. Of the state, that is the line that put the weights on the card."""
        sizes: Counter[Place] = Counter()
        for life in self.lives:
            sizes[life.origin.place] += 0 if life.category == STAND_IN else life.bytes
        return next((place for place, _ in sizes.most_common() if place.file), Place())

    @property
    def largest(self) -> Life:
        return max(self.lives, key=lambda life: (life.bytes, bool(life.shape)))

    def with_shapes_from(self, trace: Trace) -> "Share":
        """Give its blocks the shapes of their like in another trace. That of a request that failed is often known."""
        known = {(life.origin, life.bytes): life.shape for life in trace.lives if life.shape and life.origin.lines}
        lives = [life._replace(shape=life.shape or known.get((life.origin, life.bytes))) for life in self.lives]
        return Share(self.holder, lives)

    @property
    def largest_layer(self) -> tuple[str | None, int]:
        sizes: Counter[str | None] = Counter({None: 0})
        for life in self.lives:
            sizes[life.layer] += life.bytes if life.layer else 0
        return sizes.most_common(1)[0]


def holder_of(life: Life) -> str | Place:
    if life.category in STATE_CATEGORIES:
        return STATE
    if life.category == "kv_cache":
        return KV_CACHE
    if life.category == STAND_IN and life.phase == FORWARD:  # for calls whose backward is still to come
        return BATCH
    is_of_model = life.category in ("activations", "inputs") or life.is_in_module or life.phase == BACKWARD
    is_of_step = life.phase not in (SETUP, OPTIMIZER) and life.category in ("activations", "inputs", "temporaries")
    return BATCH if is_of_model and is_of_step else life.origin.place


def shares_at_overflow(trace: Trace, usable_bytes: int) -> list[Share]:
    """The holders in the step that first overflows the card, largest first.

    If the same one leads at the job's peak, the figures are those of the peak.
    """
    at_peak = _shares_at(trace, trace.peak_moment())
    span = trace.overflow_span(usable_bytes)
    if not span:
        return at_peak
    at_first = _shares_at(trace, trace.peak_moment(*span))
    leaders = [next((one.holder for one in shares if one.holder != STATE), None) for shares in (at_first, at_peak)]
    is_same_code = leaders[0] != BATCH or _batch_place(at_first) == _batch_place(at_peak)
    return at_peak if leaders[0] == leaders[1] and is_same_code else at_first


def _batch_place(shares: list[Share]) -> Place | None:
    return next((share.place for share in shares if share.holder == BATCH), None)


def _shares_at(trace: Trace, moment: int) -> list[Share]:
    lives = [life for life in trace.live_at(moment) if life.category != "workspace"]
    step = max((life.step for life in lives), default=0)
    groups: dict[str | Place, list[Life]] = defaultdict(list)
    for life in lives:
        is_latest_result = life.category == "kept" and life.is_in_module and life.step == step
        groups[BATCH if is_latest_result else holder_of(life)].append(life)
    weights = [life for life in lives if life.category == "parameters"]
    for place in [place for place in groups if isinstance(place, Place) and _mirrors(groups[place], weights)]:
        groups[STATE] += (life._replace(category=MIRRORS) for life in groups.pop(place))
    return sorted((Share(*group) for group in groups.items()), key=lambda share: -share.bytes)


def _mirrors(lives: list[Life], weights: list[Life]) -> bool:
    """Whether these were there from the start, with about as many tensors as the model has, and of the same sizes."""
    sizes = {ratio * weight.bytes for weight in weights for ratio in _WIDTH_RATIOS}
    matching = [life for life in lives if life.bytes in sizes and life.phase == SETUP]
    is_varied = len({life.bytes for life in matching}) > 1  # as weights and biases are, and a data set's items are not
    return is_varied and 2 * len(matching) >= len(weights) and bytes_of(matching) >= _MIRRORED_SHARE * bytes_of(lives)
