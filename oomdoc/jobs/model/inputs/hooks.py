"""The hooks that a model file may define: checking them, and learning what `build_batch` makes of a size."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.model.inputs.attempts import Attempt, Build, Trier
from oomdoc.jobs.model.inputs.candidates import is_mask, is_target
from oomdoc.jobs.model.inputs.layouts import named_parameters
from oomdoc.jobs.model.inputs.sizes import Resizer
from oomdoc.jobs.plan import WHOLE, Plan, Size
from oomdoc.system.errors import UsageError

Hooks = dict[str, Callable[..., Any]]

_SIGNATURES = {"build_batch": ("batch", "size"), "compute_loss": ("model", "batch"), "build_optimizer": ("model",)}
_DEFAULT_SIDE = 256  # without --size. A judgement, which has to serve as a length and as an image's side


def find_hooks(namespace: dict[str, Any], notes: list[str], is_script: bool) -> Hooks:
    hooks = {}
    for name, parameters in _SIGNATURES.items():
        hook = namespace.get(name)
        if not callable(hook):
            continue
        try:
            inspect.signature(hook).bind(*parameters)
        except TypeError:
            problem = f"{name}{inspect.signature(hook)} does not match the hook {name}({', '.join(parameters)})"
            if not is_script and name == "build_batch":  # the other names are common enough to be chance
                raise UsageError(f"{problem}. Change its parameters, or rename it.") from None
            notes.append(f"{problem}, so it was not used.")
        else:
            hooks[name] = hook
    return hooks


def plan_for_batch_hook(trier: Trier, build: Build, given: Size | None, spreads: bool) -> Plan:
    """Find the size to give `build_batch`, and how to pass its batch to the model.

    One side may mean a length, a square or a cube. What the hook and the model make of each tells which. `spreads` says
    that the batch goes to `forward`, and not whole to a loss hook or a training step.
    """
    size = given or (_DEFAULT_SIDE,)
    failures: list[Attempt] = []
    unbuilt: list[Exception] = []
    sizes = [size] if len(size) > 1 else [size * rank for rank in (1, 2, 3)]
    for sides in sizes:
        try:
            sample = build(Plan(size=sides), 2)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            unbuilt.append(error)
            continue
        for passed in _ways_to_pass(trier.model, sample) if spreads else [None]:
            attempt = trier.attempt(Plan(size=sides, passed=passed))
            if not attempt.error and not attempt.folded_rows:
                return _as_built(attempt.plan, build)
            failures.append(attempt)
    if not failures:
        raise unbuilt[0] if len(unbuilt) == 1 else unbuilt[1]  # of several, the square's
    best = max(failures, key=lambda attempt: attempt.progress)
    best = Resizer(trier, given, ()).resized(best) or best
    if best.error:
        raise best.error
    return _as_built(best.plan, build)


def _ways_to_pass(model: torch.nn.Module, sample: Any) -> Sequence[int | None]:
    """How many of a tuple's items `forward` may be meant to get. The rest are labels."""
    parameters = named_parameters(model.forward)
    if not isinstance(sample, tuple | list) or not parameters:
        return [None, WHOLE]
    least = max(1, sum(parameter.default is parameter.empty for parameter in parameters))
    most = min(len(sample), len(parameters))
    last_name = parameters[most - 1].name
    last = sample[most - 1]
    is_like_a_mask = is_mask(last_name) and (most < len(sample) or getattr(last, "dtype", None) == torch.bool)
    counts = list(range(most, least - 1, -1))
    if most == len(sample) and not is_target(last_name) and not is_like_a_mask:
        counts = counts[1:] + counts[:1]
    counts = counts or [len(sample)]
    ways = [None if count == len(sample) else count for count in counts]
    return [*ways, WHOLE]


def _as_built(plan: Plan, build: Build) -> Plan:
    """Correct the plan's size to how the hook uses it: not at all, or on more sides than it was given."""

    def shapes(size: Size, batch: int = 2) -> list[torch.Size] | None:
        try:
            made = build(dataclasses.replace(plan, size=size), batch)
        except Exception:  # it is particular about its size, so it uses it
            return None
        return [value.shape for value in tree_leaves(made) if isinstance(value, torch.Tensor)]

    assert plan.size
    usual = shapes(plan.size)
    doubled = shapes(tuple(2 * side for side in plan.size))
    if usual and usual == shapes(plan.size, 3):
        raise UsageError("build_batch() makes the same batch whatever its `batch` argument is. Use that as the count.")
    if usual and usual == doubled:
        return dataclasses.replace(plan, size=None, hook_size=plan.size)
    if len(plan.size) == 1 and usual and doubled:
        rank = sum(side != other for side, other in zip(usual[0], doubled[0], strict=False))
        if rank in (2, 3) and len(usual[0]) == rank + 2 and shapes(plan.size * rank) == usual:
            return dataclasses.replace(plan, size=plan.size * rank)
    return plan
