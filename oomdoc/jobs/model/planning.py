"""Work out how to train a target, and list what had to be guessed."""

import dataclasses
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from oomdoc.compat.modules import BatchNorm
from oomdoc.engines.meter import Meter
from oomdoc.jobs.model.blocks import pick_blocks, pick_shards
from oomdoc.jobs.model.inputs import graphs
from oomdoc.jobs.model.inputs.attempts import Trier
from oomdoc.jobs.model.inputs.candidates import Candidates
from oomdoc.jobs.model.inputs.guessing import Guesser
from oomdoc.jobs.model.inputs.hooks import plan_for_batch_hook
from oomdoc.jobs.model.inputs.hosting import hosting_notes, left_on_host
from oomdoc.jobs.model.inputs.layouts import batch_layouts, forward_layouts, named_parameters
from oomdoc.jobs.model.libraries.traits import check_suits, with_traits
from oomdoc.jobs.model.loading.target import Target
from oomdoc.jobs.model.moving import has_weights
from oomdoc.jobs.model.placing import PlacedModel
from oomdoc.jobs.model.random_paths import RandomPaths, count_detours
from oomdoc.jobs.model.steps import Step, step_for
from oomdoc.jobs.model.unreached_parts import ReachedWeights
from oomdoc.jobs.plan import STEADY_STEPS, WHOLE, InputSpec, Plan, Size, parse_input
from oomdoc.record.options import UNQUANTIZED, Options
from oomdoc.record.schema import Guess
from oomdoc.system.errors import UsageError
from oomdoc.system.units import format_shape
from oomdoc.watcher.weights import count_parameters, precision_of

# By what one sample is. These are judgements of a usual batch, which the report lists as a guess.
_DEFAULT_BATCHES = {"image": 32, "sample": 32, "sequence": 8, "volume": 2, "node": 10_000}
_TRIAL_BATCHES = (2, 5)  # BatchNorm needs two, and few other dimensions are five
_SAMPLES_BY_SIDES = {1: "sequence", 2: "image", 3: "volume"}


def make_plan(target: Target, model: nn.Module, options: Options, meter: Meter) -> Plan:
    if not has_weights(model) and not options.inference:
        raise UsageError(f"{type(model).__name__} has no parameters to train. Use --inference, or name another model.")
    plain = Options(options.target, optimizer=options.optimizer, inference=options.inference, inputs=options.inputs)
    left = left_on_host(model)
    quantization = check_suits(target, model, options)
    # Any kind of quantisation takes the same inputs, and this one leaves the most room on a real card.
    plain = dataclasses.replace(plain, quantize="nf4" if quantization else UNQUANTIZED)
    step = step_for(PlacedModel(target, model, plain, Plan(), meter))
    savings = _SavingsInUse()
    reached = ReachedWeights(type(model) if target.feed else None)
    with RandomPaths(model) as random_paths:
        plan = random_paths.with_largest_path(*_find_inputs(step, options, left))
        plan = with_traits(plan, target, model, options)
    sample = "node" if graphs.is_graph(plan) else _SAMPLES_BY_SIDES.get(len(plan.size or ()), "sample")
    plan = dataclasses.replace(plan, batch=options.batch or _DEFAULT_BATCHES[sample], sample=sample)
    tried = step.last_tried  # in which lazy layers have their weights
    plan = reached.added_to(plan, tried)
    blocks = pick_blocks(model)
    return dataclasses.replace(
        plan,
        model=type(model).__name__,
        parameters=count_parameters(tried.parameters()),
        quantization=quantization,
        precision=precision_of(tried),
        blocks=blocks,
        shards=pick_shards(tried, blocks),
        has_batch_norm=any(isinstance(module, BatchNorm) for module in model.modules()),
        has_lazy_layers=any(map(nn.parameter.is_lazy, model.parameters())),
        has_unused_parameters=step.leaves_parameters_unused or bool(plan.fixed_draws),
        uses_autocast=savings.uses_autocast,
        uses_checkpointing=savings.uses_checkpointing,
        left_out=(*target.left_out, *plan.left_out),
        least_steps=_least_steps(plan, options),
        guesses=(*target.guesses, *plan.guesses, *_guesses(plan, step, options)),
        notes=(*target.notes, *plan.notes, *hosting_notes(model, plan.on_host), *_notes(plan, options)),
    )


class _SavingsInUse:
    """Notes what the model already does to save memory, so that it is not offered as a fix.

    `make_plan` makes one before the model is first called, and reads it at the end. Its hook sees the call of every
    module, and is never removed.
    """

    def __init__(self) -> None:
        self.uses_autocast = False
        self.uses_checkpointing = False
        nn.modules.module.register_module_forward_pre_hook(self._on_call)

    def _on_call(self, module: nn.Module, _: Any) -> None:
        self.uses_autocast |= torch.is_autocast_enabled()
        frame: Any = sys._getframe()
        while frame and not self.uses_checkpointing:
            self.uses_checkpointing = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
            frame = frame.f_back


def _least_steps(plan: Plan, options: Options) -> int:
    steady_steps = 2 if options.generate else STEADY_STEPS  # a second request meets the cache that the first has left
    return count_detours(plan) + steady_steps


def _find_inputs(step: Step, options: Options, left: frozenset[str]) -> tuple[Plan, Trier]:
    """Find inputs that the model takes. `left` names the weights that its own code left on the CPU."""
    try:
        return _inputs_at(graphs.TRIAL_BATCHES if _graph_layouts(step) else _TRIAL_BATCHES, step, options, left)
    except Exception as error:
        cause = step.setup.target.cause_of(error)
        if cause is not error:
            raise cause from None
        if not options.batch or isinstance(error, UsageError | torch.cuda.OutOfMemoryError):
            raise
        try:  # some models have their batch size written into them
            return _inputs_at((options.batch,), step, options, left)
        except Exception:
            raise error from None


def _inputs_at(batches: tuple[int, ...], step: Step, options: Options, left: frozenset[str]) -> tuple[Plan, Trier]:
    trier = Trier(step.setup.model, step.setup.build_batch, step.try_forward, batches, left)
    feed = None if options.inputs else step.setup.target.feed
    plan = feed.plan(trier, options, step.setup.meter.device) if feed else None
    if plan:
        return plan, trier
    if step.setup.uses_batch_hook:
        spreads = not step.setup.uses_training_step and "compute_loss" not in step.setup.target.hooks
        plan = plan_for_batch_hook(trier, step.setup.build_batch, options.size, spreads)
    else:
        as_graph = _graph_layouts(step)
        guesser = Guesser(trier, options.size, _examples(step), graphs.GraphCandidates if as_graph else Candidates)
        layouts = as_graph or _layouts(step, options)
        plan = guesser.confirm(_stated(step, options, layouts[0])) if options.inputs else guesser.guess(layouts)
    if step.last_plan.size != plan.size or step.last_plan.inputs != plan.inputs:
        trier.attempt(plan)  # so that what `step` has seen is of this plan
    return plan, trier


def _examples(step: Step) -> list[Size]:
    """The shapes of batches of images or volumes that the model or its file shows."""
    own = tuple(getattr(getattr(step.setup.model, "example_input_array", None), "shape", ()))
    return [shape for shape in (own, *step.setup.target.examples) if len(shape) in (4, 5)]


def _graph_layouts(step: Step) -> list[Plan]:
    setup = step.setup
    if setup.uses_batch_hook:  # whose batch may count whole graphs
        return []
    whole: Any = setup.model.training_step if setup.uses_training_step else setup.target.hooks.get("compute_loss")
    return graphs.graph_layouts(setup.model, whole)


def _layouts(step: Step, options: Options) -> list[Plan]:
    if step.setup.uses_training_step:
        return batch_layouts(step.setup.model.training_step, 0)  # type: ignore[arg-type]
    if hook := step.setup.target.hooks.get("compute_loss"):
        return batch_layouts(hook, 1)
    return forward_layouts(step.setup.model, not options.inference)


def _stated(step: Step, options: Options, likeliest: Plan) -> Plan:
    """The inputs of --input, packed as the model expects its own."""
    specs = tuple(map(parse_input, options.inputs))
    if likeliest.packing == "arguments":
        return Plan(_as_arguments(specs, step.setup.model))
    if likeliest.packing == "dict" and not all(spec.name for spec in specs):
        stated_names = {spec.name for spec in specs}
        specs = _named_from(specs, [spec.name for spec in likeliest.inputs if spec.name not in stated_names])
    if likeliest.packing == "graph":
        if not all(spec.name for spec in specs):
            names = ", ".join(str(spec.name) for spec in likeliest.inputs)
            raise UsageError(f"The model reads {names} from its batch. Name each --input, like x=128.")
        return Plan(specs, "graph")
    is_named = all(spec.name for spec in specs) and likeliest.packing != "tuple"
    is_bare = len(specs) == 1 and likeliest.packing == "bare"
    if is_bare:
        return Plan(specs, "bare", passed=likeliest.passed)
    return Plan(specs, "dict" if is_named else "tuple", passed=likeliest.passed)


def _named_from(specs: tuple[InputSpec, ...], free_names: Iterable[str | None]) -> tuple[InputSpec, ...]:
    """Give each input that has no name the next free one, while those last."""
    names = iter(free_names)
    return tuple(dataclasses.replace(spec, name=spec.name or next(names, None)) for spec in specs)


def _as_arguments(specs: tuple[InputSpec, ...], model: nn.Module) -> tuple[InputSpec, ...]:
    """Name the stated inputs after `forward`'s parameters, and refuse them if they do not match those."""
    parameters = named_parameters(model.forward)
    names = [parameter.name for parameter in parameters]
    if not names:
        return specs
    stated_names = {spec.name for spec in specs}
    specs = _named_from(specs, [name for name in names if name not in stated_names])
    given = {spec.name for spec in specs}
    is_complete = all(parameter.name in given or parameter.default is not parameter.empty for parameter in parameters)
    code_flags = getattr(getattr(model.forward, "__code__", None), "co_flags", 0)
    takes_others = code_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if not is_complete or not (takes_others or given <= set(names)):
        raise UsageError(
            f"--input does not match {type(model).__name__}.forward, which takes {', '.join(names)}. "
            "Give one --input for each that has no default."
        )
    return specs


def _notes(plan: Plan, options: Options) -> list[str]:
    if not options.size or plan.size:
        return []
    if plan.hook_size:
        return ["--size does not apply: build_batch() makes the same shapes at any size."]
    return [f"--size does not apply: the input is {', '.join(map(str, plan.inputs))}. --input can change that."]


def _guesses(plan: Plan, step: Step, options: Options) -> list[Guess]:
    guesses = []
    if plan.inputs and not options.inputs:
        guesses.append(Guess("input", ", ".join(map(str, plan.inputs)), "--input or build_batch()"))
    if not plan.inputs and plan.passed not in (None, WHOLE):
        items = ", ".join(f"batch[{index}]" for index in range(plan.passed or 0))
        guesses.append(Guess("call", f"model({items})", "compute_loss()"))
    if graphs.is_graph(plan) and not options.inputs:
        guesses.append(graphs.graph_guess(plan))
    if plan.size and not options.size:
        guesses.append(Guess("size", format_shape(plan.size), "--size"))
    if not options.batch:
        guesses.append(Guess("batch", str(plan.batch), "--batch"))
    if step.guessed_loss:
        guesses.append(Guess("loss", step.guessed_loss, "compute_loss()"))
    if step.guessed_optimizer:
        guesses.append(Guess("optimizer", step.guessed_optimizer, "--optimizer or build_optimizer()"))
    return guesses
