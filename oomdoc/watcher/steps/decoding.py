"""Tells the steps of a generation from its prompt."""

from typing import Any

import torch


def is_decoding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a model is given one token of each sequence."""
    tokens = kwargs.get("decoder_input_ids", kwargs.get("input_ids", args[0] if args else None))
    if torch.is_grad_enabled() or not isinstance(tokens, torch.Tensor) or tokens.is_nested:
        return False
    return tokens.shape[1:] == (1,) and not tokens.is_floating_point()
