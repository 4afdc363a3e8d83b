"""Which of a server's settings to change at each stage, with values worked out from its log.

None of these values was tried. Where one follows from the log's figures the advice says so, and elsewhere it is a
first step that the advice offers to try.
"""

import math

from oomdoc.explain.servers.stages import Stage
from oomdoc.explain.servers.state import ServerState
from oomdoc.findings.wording import joined
from oomdoc.system.units import GIB, format_bytes

# All are judgements, from what users report to work.
_HIGHEST_SHARE = 0.95  # above it, CUDA graphs and the sampler often find no room
_LOWEST_SHARE = 0.2  # with less of a card, few models can be served
_SHARE_STEP = 0.05  # the least change that is worth a restart
_START_MARGIN_SHARE = 0.02  # the free memory moves a little from one start to the next
_WEIGHTS_SHARE = 0.8  # of a card, the most that weights can take and leave room to serve
_LEAST_CACHE_BYTES = GIB  # several thousand tokens, for most models
_USUAL_OVERHEAD_BYTES = 4 * GIB  # the trial pass and the libraries seldom take more
_FOUR_BIT_SHARE = 0.3  # of a 16-bit model's size: scales and embeddings keep it above a quarter
_MAX_CARDS = 8  # in one machine
_MODEST_LENGTH_TOKENS = 8192
_LEAST_LENGTH_TOKENS = 1024  # a shorter context is of little use
_LEAST_STEP_TOKENS = 512
_LENGTH_ROUNDING_TOKENS = 256  # a multiple of the usual block sizes
_MODEST_SEQUENCES = 64  # a quarter of vLLM's least default


def server_advice(state: ServerState) -> tuple[str | None, str]:
    """Give what the log shows of the stage and the memory, and what to change."""
    cures = {
        Stage.STARTING: _at_start,
        Stage.LOADING: _while_loading,
        Stage.PROFILING: _while_profiling,
        Stage.SIZING_CACHE: _cache_too_small,
        Stage.WAKING: _while_waking,
        Stage.RUNNING: _in_any_pass,
        Stage.UNKNOWN: _at_any_stage,
    }
    cure = cures.get(state.stage, _beside_the_cache)(state)
    return joined(_where(state), _memory(state)) or None, cure


def _where(state: ServerState) -> str | None:
    if state.stage is Stage.UNKNOWN or "cache_needed" in state.figures:
        return None
    if state.stage is Stage.SIZING_CACHE or (state.stage is Stage.STARTING and "free" in state.figures):
        return None  # the finding's own message says it
    failed = "failed" if state.is_stage_certain else "seems to have failed"
    return f"{state.dialect.name} {failed} {state.stage.value}."


def _memory(state: ServerState) -> str | None:
    """Repeat the log's own figures for the memory and the length."""
    if state.stage is Stage.LOADING:
        if not _needed_for_model(state) or not state.model_bytes:
            return None
        source = "Going by the model's name, they take about" if state.is_model_size_guessed else "They take"
        return f"{source} {format_bytes(state.model_bytes)}."
    if state.stage is Stage.STARTING:
        return None
    sizes = {"the weights": state.weights_bytes, "the trial pass": state.activation_bytes}
    if state.stage is not Stage.PROFILING and (state.cache_bytes or 0) > 0:
        sizes["the KV cache"] = state.cache_bytes
    parts = [f"{format_bytes(size)} for {name}" for name, size in sizes.items() if size]
    said = f"Its log gives {_listed(parts, 'and')}." if parts else None
    if state.stage is not Stage.SIZING_CACHE:
        return said
    if (state.cache_bytes or 0) < 0:
        return joined(said, f"It was {format_bytes(-(state.cache_bytes or 0))} over its share, before any cache.")
    length = f"One request of {state.length_tokens or 0:,} tokens"
    if "cache_needed" in state.figures and state.length_tokens:
        return joined(said, f"{length} needs {format_bytes(state.figures['cache_needed'])} of cache.")
    if "fitting_tokens" in state.figures and state.length_tokens:
        return joined(said, f"{length} must fit, and the cache holds {state.figures['fitting_tokens']:,}.")
    return said


def _at_start(state: ServerState) -> str:
    free_bytes = state.figures.get("free")
    if free_bytes is None or not state.total_bytes:
        return "Nothing was loaded yet, so an earlier server or its workers may still hold the card."
    share = _rounded_down(free_bytes / state.total_bytes - _START_MARGIN_SHARE)
    if share < _LOWEST_SHARE:
        return f"The {format_bytes(free_bytes)} that was free is probably too little for a lower share to help."
    return (
        f"To use what is free, pass {state.spelled(state.dialect.share, share)}: the weights and the KV cache must "
        f"then fit in {format_bytes(share * state.total_bytes)}."
    )


def _while_loading(state: ServerState) -> str:
    if state.failed_in_adapters and state.dialect.fewer_adapters:
        return joined(_adapters(state), _smaller_weights(state))
    return f"{_smaller_weights(state)} A shorter context or fewer requests are unlikely to help here."


def _needed_for_model(state: ServerState) -> float | None:
    """Count the cards that the model needs side by side. None if its size is unknown, or explains no failure."""
    if not state.model_bytes or not state.total_bytes:
        return None
    cards = state.model_bytes / state.pipeline_stages / (_WEIGHTS_SHARE * state.total_bytes)
    return cards if cards > (state.cards or 1) else None


def _smaller_weights(state: ServerState) -> str:
    """List the ways to put fewer weights on each card, leaving out any that the model's size rules out."""
    dialect = state.dialect
    cards = state.cards or 1
    needed_cards = _needed_for_model(state) if state.stage is Stage.LOADING else None
    excess = needed_cards / cards if needed_cards else 1  # how many times too large each card's part is
    ways = []
    if not state.is_quantised and excess <= 2:
        ways.append(f"quantise the weights ({state.spelled(dialect.eight_bit_weights)}, or a 4-bit AWQ or GPTQ model)")
    elif not state.is_quantised and excess * _FOUR_BIT_SHARE <= 1:
        ways.append("use a model that is quantised to 4 bits (AWQ or GPTQ)")
    more_cards = max(2 * cards, 2 ** math.ceil(math.log2(needed_cards or 1)))
    split = f"split the model over {more_cards * state.pipeline_stages} cards"
    if more_cards <= _MAX_CARDS:
        ways.append(f"{split} ({state.spelled(dialect.cards, more_cards)})")
    else:
        ways.append(f"{split} on several machines")
    if dialect.offload and needed_cards and state.total_bytes and excess <= 2:
        offload_gib = math.ceil((excess - 1) * _WEIGHTS_SHARE * state.total_bytes / GIB)
        ways.append(f"keep some in RAM, which is slow ({state.spelled(dialect.offload, offload_gib)})")
    else:
        ways.append("use a smaller or more quantised model" if state.is_quantised else "use a smaller model")
    return _capitalised(f"{_listed(ways, 'or')}.")


def _while_profiling(state: ServerState) -> str:
    smaller_pass = joined(_images(state), _adapters(state), _try(_smaller_pass(state), "to shrink that pass"))
    if _weights_fill_card(state):
        return f"The weights leave little room. {_smaller_weights(state)} {smaller_pass}".strip()
    return joined(smaller_pass, f"If that is not enough: {_uncapitalised(_smaller_weights(state))}")


def _weights_fill_card(state: ServerState) -> bool:
    return bool(state.total_bytes and (state.weights_bytes or 0) > _WEIGHTS_SHARE * state.total_bytes)


def _smaller_pass(state: ServerState) -> list[str | None]:
    return [_shorter_length(state), _fewer_sequences(state), _fewer_step_tokens(state)]


def _cache_too_small(state: ServerState) -> str:
    """Advise where the server itself found that its KV cache would be too small, and refused to start."""
    dialect = state.dialect
    if "fitting_sequences" in state.figures:
        return f"Pass {state.spelled(dialect.sequences, state.figures['fitting_sequences'])}, the most that it holds."
    fitting_tokens = _fitting_tokens(state)
    if not fitting_tokens:
        return _no_cache(state)
    whose = f"{dialect.name}'s own figure" if "fitting_tokens" in state.figures else "which that cache should hold"
    shorter = f"{state.spelled(dialect.length, fitting_tokens)} ({whose}) or less"
    if fitting_tokens < _LEAST_LENGTH_TOKENS:
        return f"{_no_cache(state)} As it is, it can only start with {shorter}."
    longer = [_higher_share(state, _missing_cache_bytes(state))]
    if not state.has_eight_bit_cache:
        longer.append(f"{state.spelled(dialect.eight_bit_cache)} holds about twice the tokens.")
    more_cards = 2 * (state.cards or 1)
    if more_cards <= _MAX_CARDS:
        longer.append(f"{state.spelled(dialect.cards, more_cards)} adds other cards' memory.")
    ways = [way.rstrip(".") for way in longer if way]
    return joined(f"Pass {shorter}.", f"For a longer context: {'; '.join(ways)}." if ways else None)


def _fitting_tokens(state: ServerState) -> int | None:
    """Give the longest request that the cache holds: the server's own figure, or else one in proportion."""
    if "fitting_tokens" in state.figures:
        return state.figures["fitting_tokens"]
    needed_bytes = state.figures.get("cache_needed")
    if not (needed_bytes and state.length_tokens and (state.cache_bytes or 0) > 0):
        return None
    return _rounded_length(state.length_tokens * (state.cache_bytes or 0) / needed_bytes)


def _missing_cache_bytes(state: ServerState) -> int | None:
    """Work out how much more cache one request of the full length needs."""
    if state.cache_bytes is None:
        return None
    if "cache_needed" in state.figures:
        return state.figures["cache_needed"] - state.cache_bytes
    fitting_tokens = state.figures.get("fitting_tokens")
    if fitting_tokens and state.length_tokens:
        return int(state.cache_bytes * (state.length_tokens / fitting_tokens - 1))
    return _LEAST_CACHE_BYTES - state.cache_bytes


def _no_cache(state: ServerState) -> str:
    """Advise where the weights and the trial pass left next to nothing of the server's share."""
    share = _higher_share(state, _missing_cache_bytes(state))
    # SGLang makes no trial pass: its cache is simply its share less the weights.
    smaller_pass = None if state.dialect.name == "SGLang" else _try(_smaller_pass(state), "to shrink the trial pass")
    pass_is_large = (state.activation_bytes or 0) > (state.weights_bytes or 0)
    if state.total_bytes and (state.weights_bytes or 0) > _HIGHEST_SHARE * state.total_bytes:
        return _smaller_weights(state)
    if pass_is_large:
        return joined(_images(state), smaller_pass, share)
    if not share:
        too_little = "A larger share of the card alone is unlikely to be enough."
        return joined(_smaller_weights(state), _images(state), smaller_pass, too_little)
    return joined(share, _images(state), smaller_pass, f"Or {_uncapitalised(_smaller_weights(state))}")


def _higher_share(state: ServerState, missing_bytes: int | None) -> str | None:
    """Advise a larger share of the card. None where the share is at its highest, or even that would be too little."""
    setting = state.dialect.share
    now = state.share or state.dialect.usual_share
    if now >= _HIGHEST_SHARE:
        return None
    if _is_beyond_any_share(state, now):
        return None
    if missing_bytes and missing_bytes > 0 and state.total_bytes:
        share = _rounded_up(now + missing_bytes / state.total_bytes)
        if share > _HIGHEST_SHARE:
            return None
        return f"{state.spelled(setting, share)} {_now(state)} should add the {format_bytes(missing_bytes)} it lacks."
    share = _rounded_up(max(state.dialect.usual_share, now + _SHARE_STEP, (state.least_share or 0) + _SHARE_STEP))
    share = min(share, _HIGHEST_SHARE)
    if share <= (state.least_share or 0):
        return None
    gain = f"{share - now:.0%} more of the card"
    return f"{state.spelled(setting, share)} {_now(state)} gives the cache {gain}, if that is free."


def _is_beyond_any_share(state: ServerState, now: float) -> bool:
    """Whether the highest share would still leave no cache, on a card whose size the log only hints at."""
    if state.total_bytes or not state.weights_bytes or state.cache_bytes is None:
        return False
    total_bytes = (state.weights_bytes + _USUAL_OVERHEAD_BYTES + state.cache_bytes) / now
    return state.cache_bytes < 0 < total_bytes and (_HIGHEST_SHARE - now) * total_bytes < -state.cache_bytes


def _beside_the_cache(state: ServerState) -> str:
    """Advise where the cache took its share, and too little was left for graphs, the sampler or a request."""
    dialect = state.dialect
    lower_share = _lower_share(state)
    settings: list[str | None] = []
    if state.stage is Stage.SERVING:
        settings = [_fewer_step_tokens(state) or _shorter_length(state), _fewer_sequences(state)]
    elif state.stage is not Stage.MAKING_CACHE:
        settings = [_fewer_sequences(state)]
    smaller = _try(settings, "for smaller batches")
    no_graphs = None
    if state.has_graphs and state.stage is Stage.CAPTURING:
        no_graphs = f"{state.spelled(dialect.no_graphs)} skips the graphs, at some cost in speed."
    steps = [smaller, lower_share] if state.stage is Stage.WARMING_UP else [lower_share, no_graphs, smaller]
    images = _images(state) if state.failed_in_images else None
    logprobs = None
    if state.failed_in_logprobs and state.stage is Stage.SERVING:
        logprobs = "It was computing logprobs, which take memory for each token: ask for them on shorter prompts."
    return joined(images, logprobs, *steps, _adapters(state), None if lower_share else _smaller_weights(state))


def _lower_share(state: ServerState) -> str | None:
    """Advise a share that frees what the request lacked. None where the cache is too small to give that up."""
    now = state.share or state.dialect.usual_share
    card = state.card
    cut = _SHARE_STEP
    if card:
        lacking_bytes = card.requested_bytes - (card.free_bytes or 0)
        # A request is seldom the last one of its pass, hence the step on top.
        cut += max(0, lacking_bytes / card.total_bytes, now - 1 + card.outside_bytes / card.total_bytes)
    share = _rounded_down(round(now - cut, 2))
    if share < _LOWEST_SHARE:
        return None
    setting = f"{state.spelled(state.dialect.share, share)} {_now(state)}"
    if not state.total_bytes:
        return f"Try {setting}: a smaller KV cache leaves more room for the rest."
    freed_bytes = (now - share) * state.total_bytes
    advice = f"Try {setting}, which takes {format_bytes(freed_bytes)} from the KV cache for the rest."
    if state.cache_bytes is None:
        return advice if share * state.total_bytes > (state.weights_bytes or 0) else None
    if freed_bytes >= state.cache_bytes:
        return None
    left_tokens = _rounded_length((state.cache_tokens or 0) * (1 - freed_bytes / state.cache_bytes))
    if 0 < left_tokens < (state.length_tokens or 0):
        advice += f" That cache then needs {state.spelled(state.dialect.length, left_tokens)}."
    return advice


def _while_waking(state: ServerState) -> str:
    free_first = "Free the trainer's memory before waking it: offload its weights and call torch.cuda.empty_cache()."
    return joined(free_first, _lower_share(state))


def _in_any_pass(state: ServerState) -> str:
    """Advise on a pass that may have been the trial one, before there was any cache to shrink."""
    lower_share = _lower_share(state)
    return joined(
        _images(state),
        _adapters(state),
        _try(_smaller_pass(state), "for smaller batches"),
        f"If the KV cache was made already, {_uncapitalised(lower_share)}" if lower_share else _smaller_weights(state),
    )


def _at_any_stage(state: ServerState) -> str:
    if not _lower_share(state):
        return _in_any_pass(state)
    return f"{_in_any_pass(state)} If the weights had not loaded, {_uncapitalised(_smaller_weights(state))}"


def _shorter_length(state: ServerState) -> str | None:
    now = state.length_tokens
    tokens = min(_MODEST_LENGTH_TOKENS, now // 2) if now else _MODEST_LENGTH_TOKENS
    return _changed(state, state.dialect.length, tokens, now) if tokens >= _LEAST_LENGTH_TOKENS else None


def _fewer_sequences(state: ServerState) -> str | None:
    now = state.sequences
    sequences = min(_MODEST_SEQUENCES, now // 2) if now else _MODEST_SEQUENCES
    return _changed(state, state.dialect.sequences, sequences, now) if sequences else None


def _fewer_step_tokens(state: ServerState) -> str | None:
    now = state.step_tokens
    tokens = min(_MODEST_LENGTH_TOKENS, (now or 0) // 2)
    return _changed(state, state.dialect.step_tokens, tokens, now) if tokens >= _LEAST_STEP_TOKENS else None


def _images(state: ServerState) -> str | None:
    if not (state.failed_in_images or state.has_images):
        return None
    cause = "The request came from the image encoder" if state.failed_in_images else "Its trial pass includes media"
    limit = state.dialect.fewer_images
    return f"{cause}: allow smaller inputs, or fewer" + (f" ({state.spelled(limit)})." if limit else ".")


def _adapters(state: ServerState) -> str | None:
    limit = state.dialect.fewer_adapters
    if not (state.failed_in_adapters and limit):
        return None
    return f"LoRA adapters take room too: try {state.spelled(limit)}, and a maximum rank no higher than theirs."


def _changed(state: ServerState, setting: str, value: int, now: int | None) -> str:
    return state.spelled(setting, value) + (f" (now {now})" if now else " (if higher now)")


def _now(state: ServerState) -> str:
    return f"(now {state.share:g})" if state.share else f"(usually {state.dialect.usual_share:g})"


def _try(settings: list[str | None], purpose: str) -> str | None:
    known = [setting for setting in settings if setting]
    return f"Try {_listed(known, 'and')} {purpose}." if known else None


def _rounded_length(tokens: float) -> int:
    return int(tokens // _LENGTH_ROUNDING_TOKENS) * _LENGTH_ROUNDING_TOKENS


def _rounded_down(share: float) -> float:
    return math.floor(round(share * 100, 6)) / 100


def _rounded_up(share: float) -> float:
    return math.ceil(round(share * 100, 6)) / 100


def _listed(parts: list[str], last_word: str) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} {last_word} {parts[-1]}"


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _uncapitalised(text: str) -> str:
    return text[:1].lower() + text[1:]
