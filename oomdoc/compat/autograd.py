"""What autograd is doing now."""

from typing import Any, NamedTuple

import torch


class Node(NamedTuple):
    """The autograd node that an operation has just made or, in backward, the one that it works for."""

    number: int
    is_running: bool
    builds_graph: bool
    is_under_no_grad: bool


def current_node() -> Node:
    running = torch._C._current_autograd_node()
    number = running._sequence_nr() if running else torch._C._autograd._get_sequence_nr() - 1
    return Node(number, running is not None, torch.is_grad_enabled(), _is_under_no_grad())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_plain_backward() -> bool:
    """Whether backward is running, and is neither recomputing a checkpoint nor building a graph of the gradients."""
    return in_backward() and not torch.is_grad_enabled()


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._post_accumulate_grad_hooks)


def _is_under_no_grad() -> bool:
    """Whether the program has switched gradients off, with `no_grad` or inference mode.

    A custom function's forward does not count, since what it makes may be saved. It has gradients off too, but is told
    apart by having forward-mode ones off as well.
    """
    return torch.is_inference_mode_enabled() or (not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled())


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def running_node() -> tuple[str, list[tuple[int, ...]]] | None:
    """The name of the node that backward is running, and the shapes of the gradients that it makes."""
    node = torch._C._current_autograd_node()
    if not node:
        return None
    shapes = []
    for receiver, slot in node.next_functions:
        metadata = getattr(receiver, "_input_metadata", ())
        if slot < len(metadata) and not metadata[slot].is_nested_tensor:
            shapes.append(tuple(metadata[slot].shape))
    return node.name(), shapes


def saved_by(node: Any) -> list[torch.Tensor]:
    """The tensors that a node has saved for backward.

    They are read without unpacking, which would run a checkpoint again. Empty in a torch that has no way to do so.
    """
    slots = [getattr(node, name, None) for name in dir(node) if name.startswith("_raw_saved_")]
    tensors = []
    for slot in slots:
        for saved in slot if isinstance(slot, tuple) else (slot,):
            data = getattr(saved, "data", None)
            if isinstance(data, torch.Tensor):
                tensors.append(data)
    return tensors


def saved_value(node: Any, name: str) -> Any:
    """An argument that a node has kept of its operation, or None."""
    return getattr(node, f"_saved_{name}", None)


def result_shapes(node: Any) -> list[tuple[int, ...]]:
    """The shapes of what a node's operation returned. A nested tensor has none."""
    return [() if result.is_nested_tensor else tuple(result.shape) for result in getattr(node, "_input_metadata", ())]
