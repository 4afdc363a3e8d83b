"""One snapshot of a recording, with every block put in its category, module and line."""

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oomdoc.engines.operations import OperationCall, dtype_name
from oomdoc.system import frames
from oomdoc.system.frames import Frame, Place
from oomdoc.system.units import Shape
from oomdoc.trace.ledger import Block
from oomdoc.trace.lives import Origin
from oomdoc.watcher.attribution.markers import MARKER_FILE, ModuleMarkers
from oomdoc.watcher.attribution.origins import Origins
from oomdoc.watcher.attribution.precedents import MIN_BYTES
from oomdoc.watcher.attribution.recorder import Mark, ModuleName, Recorder
from oomdoc.watcher.attribution.sharding import category_by_maker
from oomdoc.watcher.attribution.stacks import once_per_stack, share_equal_stacks
from oomdoc.watcher.steps.phases import BACKWARD, FORWARD, INFERENCE, INPUT, SETUP

_USES_LIBRARIES = re.compile(r"mm$|mv$|dot$|_addmm|conv|cudnn|linalg|fft|attention|transformer")
_SHORT_NAMES = re.compile(r"^_+(scaled_dot_product_)?|^native_|_with_indices$|_forward$")
_KV_CACHE_DEPTH = 12  # innermost frames. Chosen to reach past torch's own without reading whole stacks
_KV_CACHE_FILES = ("transformers/cache_utils.py", "transformers\\cache_utils.py")
_FIRST_STEP_WITH_INPUT = 2  # the first step's batch is made in set-up, so there is none to compare this one's with
_ASKS_FOR_WORKSPACE = re.compile(r"conv|cudnn|fft")


@dataclass(slots=True)
class Identity:
    """What is known of a block beyond its address and stack."""

    category: str | None = None
    owner: int | None = None  # id of its parameter or buffer
    shape: Shape | None = None
    dtype: str | None = None
    call: OperationCall | None = None
    is_under_no_grad: bool = False


_UNKNOWN = Identity()


def _is_checkpointing(frame: Frame) -> bool:
    return frame["filename"].endswith("checkpoint.py")


def _makes_kv_cache(stack: Sequence[Frame]) -> bool:
    """The KV cache is known by the code that made it, since its tensors are replaced at every token."""
    return any(frame["filename"].endswith(_KV_CACHE_FILES) for frame in stack[:_KV_CACHE_DEPTH])


def _category_by_stack(stack: Sequence[Frame]) -> str | None:
    return "kv_cache" if _makes_kv_cache(stack) else category_by_maker(stack)


def _running_module(
    markers: ModuleMarkers, names: Mapping[int, ModuleName], stack: Sequence[Frame]
) -> ModuleName | None:
    """The innermost module in a recorded stack. A shared one goes by its name under the module that called it."""
    outermost_first = [names[key] for key in reversed(markers.module_ids_in(stack)) if key in names]
    found = None
    for module in outermost_first:
        if module.other_names:
            prefix = f"{found.name}." if found else ""
            under_caller = (name for name in (module.name, *module.other_names) if name.startswith(prefix))
            module = module._replace(name=next(under_caller, module.name))
        found = module
    return found


class History:
    """Takes a snapshot of a `Recorder`, and answers what each block in it is and where it came from.

    `Watcher` makes one for each look, and `OtherCards` one for each further card. Making it is the costly part: it
    reads the logged operations, then the stacks, then the labels, and a later source overrides an earlier one. It
    also teaches the recorder its precedents and workspaces. After that it is only read.

    A moment is an index into the ledger's events. The clock is the allocator's count of allocations.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.snapshot = recorder.meter.snapshot()
        self.ledger = recorder.meter.ledger(self.snapshot)
        self._recorder = recorder
        self.precedents = recorder.precedents
        self.fallbacks = list(recorder.fallbacks.seen.values())
        self.checkpointed_modules = recorder.checkpointed_modules
        self.model_methods = recorder.model_methods
        self.module_ids_in = recorder.markers.module_ids_in
        self.module_types_in = recorder.markers.module_types_in
        self.running_module = once_per_stack(functools.partial(_running_module, recorder.markers, recorder.names))
        self.origin_of_stack = once_per_stack(Origins().of_stack)
        self._telling_frame = once_per_stack(frames.telling_frame)
        self._clock_at_start = recorder.meter.clock() - len(self.ledger.allocations)
        if recorder.stack_sampling:
            recorder.stack_sampling.lend_stacks(self.ledger, self._clock_at_start)
        share_equal_stacks(self.ledger.blocks)
        self.marks = list(recorder.marks)
        self.host_bytes = recorder.host_bytes
        self._mark_events = [self.first_event_after(mark.clock) for mark in self.marks]
        self._backward_events = [
            event for event, mark in zip(self._mark_events, self.marks, strict=True) if mark.phase == BACKWARD
        ]
        self._failures = self.ledger.failures()
        self._identities: dict[Block, Identity] = defaultdict(Identity)
        self.calls = recorder.meter.operations()
        self.stand_ins = self._find_stand_ins()
        self._read_operations()
        self._read_stacks()
        self._read_labels()
        self._forward_results = self._trace_backward()
        self._read_precedents()

    def first_event_after(self, clock: int) -> int:
        """The event of the first allocation after a reading of the clock, or -1 if that has left the history."""
        index = clock - self._clock_at_start
        if index < 0:
            return -1
        allocations = self.ledger.allocations
        return allocations[index].born if index < len(allocations) else self.ledger.end

    def clock_at(self, moment: int) -> int:
        return self._clock_at_start + bisect.bisect_right(self.ledger.allocations, moment, key=lambda block: block.born)

    def mark_at(self, moment: int) -> Mark:
        """The phase and the step that a moment lies in."""
        return self.marks[self._mark_index_at(moment)]

    def turn_at(self, moment: int) -> int:
        """A count that rises after each step and each backward."""
        return self._turns[self._mark_index_at(moment)]

    @functools.cached_property
    def _turns(self) -> list[int]:
        pairs = itertools.pairwise(self.marks)
        begins_turn = (later.step != earlier.step or earlier.phase == BACKWARD for earlier, later in pairs)
        return list(itertools.accumulate(begins_turn, initial=0))

    def _mark_index_at(self, moment: int) -> int:
        if 0 <= moment < self.ledger.end and self.ledger.events[moment]["action"] == "oom":
            # A failed request does not move the clock, so it counts with the allocation that would have come next.
            moment = self.first_event_after(self.clock_at(moment))
        return max(0, bisect.bisect_right(self._mark_events, moment) - 1)

    def phase_starts(self) -> list[tuple[int, Mark]]:
        return list(zip(self._mark_events, self.marks, strict=True))

    def identity(self, block: Block) -> Identity:
        return self._identities.get(block, _UNKNOWN)

    def category(self, block: Block, moment: int) -> str:
        """Classify a block by its label or, failing that, by the phase of its birth and how long it has lived."""
        if block in self.stand_ins:
            return "kept"
        identity = self.identity(block)
        if identity.category and identity.category != "inputs":
            return identity.category
        if self._is_lasting_workspace(block):
            return "workspace"
        birth = self.mark_at(block.born)
        if block.born < 0 or birth.phase == SETUP:
            from_setup = self._recorder.setup_blocks
            is_later = block.born < 0 and from_setup is not None and (block.address, block.bytes) not in from_setup
            return identity.category or ("kept" if is_later else "other")
        age_steps = self.mark_at(moment).step - birth.step
        if identity.category or birth.phase == INPUT:
            if age_steps > 1:
                return "kept"
            return "inputs" if identity.category or self._comes_with_each_step(block, birth.step) else "other"
        if birth.phase in (FORWARD, INFERENCE):
            return self._category_of_result(block, birth, age_steps)
        if age_steps > 1:
            return "kept"
        if birth.phase == BACKWARD and any(frame["filename"] == MARKER_FILE for frame in block.frames):
            return "activations"  # computed again by checkpointing
        return "temporaries"

    def is_workspace(self, block: Block) -> bool:
        """Whether its category is `workspace`, which does not depend on the moment."""
        may_be = self.identity(block).category == "workspace" or self._is_lasting_workspace(block)
        return may_be and self.category(block, block.born) == "workspace"

    def _is_lasting_workspace(self, block: Block) -> bool:
        """Whether it is a workspace that a library keeps for good, as cuBLAS does."""
        return block.died == self.ledger.end and (block.address, block.requested_bytes) in self._recorder.library_blocks

    def _comes_with_each_step(self, block: Block, step: int) -> bool:
        """Whether a block from between two steps is of the batch, as labels are, and not a copy made now and then."""
        if block.bytes < MIN_BYTES or step <= _FIRST_STEP_WITH_INPUT:
            return True
        steps = self._steps_of_lines_between_steps.get(frames.location(self.frame_of(block)), ())
        return step - 1 in steps or step + 1 in steps

    @functools.cached_property
    def _steps_of_lines_between_steps(self) -> dict[Place, set[int]]:
        steps = defaultdict(set)
        for block in self.ledger.allocations:
            if block.bytes >= MIN_BYTES and (birth := self.mark_at(block.born)).phase == INPUT:
                steps[frames.location(self.frame_of(block))].add(birth.step)
        return steps

    def shown_category(self, block: Block, moment: int) -> str:
        """Like `category`, but the weights of a model that is never called count as parameters."""
        category = self.category(block, moment)
        return "parameters" if category == "other" and block.address in self._recorder.spare_weights else category

    def _category_of_result(self, block: Block, birth: Mark, age_steps: int) -> str:
        """Classify what a forward pass made, by whether it lasts until a backward uses it."""
        index = bisect.bisect_right(self._backward_events, block.born)
        backward = self._backward_events[index] if index < len(self._backward_events) else None
        has_own_backward = backward is not None and self.mark_at(backward).step == birth.step
        if age_steps > 0:
            is_freed_by_backward = block.died < self.ledger.end and self.mark_at(block.died).phase == BACKWARD
            # In a GAN one optimizer has ended the step, while the other's backward is still to come.
            may_await_backward = self._recorder.has_several_optimizers and birth.phase == FORWARD and age_steps == 1
            if may_await_backward and not self.identity(block).is_under_no_grad:
                is_last = birth.step == self.marks[-1].step - 1 and bool(self._failures)
                return "activations" if is_freed_by_backward or is_last else "kept"
            return "activations" if is_freed_by_backward and not has_own_backward else "kept"
        if self.identity(block).is_under_no_grad or (birth.phase == INFERENCE and not has_own_backward):
            return "temporaries"
        return "temporaries" if backward is not None and block.died < backward else "activations"

    def owning_module(self, block: Block) -> ModuleName | None:
        block = self.forward_result(block)
        return self._recorder.names.get(self.identity(block).owner or 0) or self.running_module(block.frames)

    def module_of(self, block: Block) -> tuple[str, str] | None:
        """The name and type of the innermost module that owns or made the block."""
        identity = self.identity(self.forward_result(block))
        module = self.owning_module(block)
        if module and module.has_children and identity.call and not identity.owner:
            # A function that a larger module calls, such as F.relu, counts as a layer of its own.
            function = f"{_SHORT_NAMES.sub('', identity.call.name)}()"
            is_root = module.name == module.type
            name = function if is_root else f"{module.name}.{function}"
            return name, "function"
        return module[:2] if module else None

    def frame_of(self, block: Block) -> Frame | None:
        return self._telling_frame(self.forward_result(block).frames)

    def origin_of(self, block: Block) -> Origin:
        """The stack that asked for a block or, for a gradient or an optimizer's state, for its weight."""
        identity = self.identity(block)
        maker = self.forward_result(block)
        if identity.category in ("gradients", "optimizer"):
            maker = self._weights.get(identity.owner or 0, maker)
        return self.origin_of_stack(self.ledger.allocation_frames(maker))

    @functools.cached_property
    def _weights(self) -> dict[int, Block]:
        """The parameters' blocks, by their owners."""
        identities = ((block, self.identity(block)) for block in self.ledger.blocks)
        return {one.owner: block for block, one in identities if one.owner and one.category == "parameters"}

    def forward_result(self, block: Block) -> Block:
        """For a result of backward, the tensor that it was made for. Any other block is its own."""
        return self._forward_results.get(block, block)

    def _trace_backward(self) -> dict[Block, Block]:
        """Map each result of backward, which has no Python stack, to the forward result whose node made it."""
        by_node: dict[int, Block] = {}
        found = {}
        for block in self.ledger.allocations:
            identity = self.identity(block)
            if not identity.call or identity.category in ("gradients", "workspace"):
                continue
            node = identity.call.node
            if not node.is_running:
                by_node.setdefault(node.number, block)
            elif not self._telling_frame(block.frames) and not any(map(_is_checkpointing, block.frames)):
                if node.builds_graph:  # backward's thread then numbers nodes too, and the numbers clash
                    return {}
                if node.number in by_node:
                    found[block] = by_node[node.number]
        return found

    def _find_stand_ins(self) -> set[Block]:
        """Find the blocks that a trial made for steps that it left out, and lend each the stack of its original."""
        originals = self._recorder.stand_ins
        found = set()
        latest: dict[int, Block] = {}
        for block in self.ledger.blocks if originals else ():  # in order of birth
            if block.address in originals and block.frames and frames.is_ours(block.frames[0]["filename"]):
                found.add(block)
                block.frames = latest.get(originals[block.address], block).frames
            latest[block.address] = block
        return found

    def _read_operations(self) -> None:
        """Give the outputs of each logged operation their shapes, and find the workspaces among its other blocks."""
        allocations = self.ledger.allocations
        for call in self.calls:  # an inner call ends, and so comes, before the outer one
            first = call.first_clock - self._clock_at_start
            last = call.last_clock - self._clock_at_start
            if first < 0:
                continue
            blocks = allocations[first:last]
            made = {block.address: block for block in blocks}
            for address, shape, dtype in call.outputs:
                if block := made.get(address):
                    self._identities[block] = Identity(None, None, shape, dtype, call, call.node.is_under_no_grad)
                    self.precedents.learn(block, shape, dtype, call)
            for block in blocks:
                if block in self._identities:
                    continue
                stays = block.died == self.ledger.end and not call.failed and _USES_LIBRARIES.search(call.name)
                is_freed_at_once = block.died == block.born + 1
                is_workspace = stays or (is_freed_at_once and _ASKS_FOR_WORKSPACE.search(call.name))
                self._identities[block] = Identity("workspace" if is_workspace else None, call=call)
                if stays:
                    self._recorder.library_blocks.add((block.address, block.requested_bytes))

    def _read_precedents(self) -> None:
        """Describe the blocks from after the log of operations had stopped, by what their lines made before."""
        logged = self.calls[-1].last_clock - self._clock_at_start if self.calls else len(self.ledger.allocations)
        precedents_at = once_per_stack(self.precedents.at)
        was_under_no_grad = once_per_stack(self.precedents.was_under_no_grad)
        for block in self.ledger.allocations[max(0, logged) :]:
            if block.requested_bytes < MIN_BYTES:
                continue
            precedents = precedents_at(block.frames)
            if not precedents:
                continue
            identity = self._identities[block]
            identity.is_under_no_grad = was_under_no_grad(block.frames)
            alike = [precedent for precedent in precedents if precedent.requested_bytes == block.requested_bytes]
            if identity.shape is None and len({(precedent.shape, precedent.dtype) for precedent in alike}) == 1:
                identity.shape = alike[0].shape
                identity.dtype = alike[0].dtype
                identity.call = alike[0].call if len(alike) == 1 else None

    def _read_stacks(self) -> None:
        category_of = once_per_stack(_category_by_stack)
        for block in self.ledger.blocks:
            if category := category_of(block.frames):
                self._identities[block].category = category

    def _read_labels(self) -> None:
        """Apply each label to the blocks that were the latest at its addresses when it was made."""
        at_address: dict[int, list[Block]] = defaultdict(list)
        for block in self.ledger.blocks:  # in order of birth
            at_address[block.address].append(block)
        for label in [*self._recorder.state_labels, *self._recorder.labels]:
            moment = self.first_event_after(label.clock)
            if moment < 0 and label.category in ("inputs", "gradients"):
                continue  # too old to place, and too short-lived to be in the same place still
            for address, owner, shape, dtype in label.tensors:
                blocks = at_address.get(address, [])
                if index := bisect.bisect_left(blocks, max(moment, 0), key=lambda block: block.born):
                    identity = self._identities[blocks[index - 1]]
                    identity.category = label.category
                    identity.owner = owner
                    identity.shape = tuple(shape)
                    identity.dtype = dtype_name(dtype)
