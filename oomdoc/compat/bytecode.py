"""A function's bytecode as a few kinds of step, which are the same from Python 3.10 to 3.14."""

import bisect
import dis
import enum
import functools
import operator
import re
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple


class Kind(enum.Enum):
    """What a step does. Each comment names the step's argument."""

    CONSTANT = enum.auto()  # the value
    LOAD = enum.auto()  # the variable's name
    ATTRIBUTE = enum.auto()  # its name
    STORE = enum.auto()  # the variable's name
    UNARY = enum.auto()  # the operator, as a function
    BINARY = enum.auto()  # the operator, as a function
    CALL = enum.auto()  # the number of arguments
    COPY = enum.auto()  # the item's depth in the stack, from 1
    SWAP = enum.auto()  # the depth of the item that changes places with the top one
    POP = enum.auto()
    JUMP = enum.auto()  # the target's offset
    BRANCH = enum.auto()  # a `Branch`
    RETURN = enum.auto()
    YIELD = enum.auto()
    RAISE = enum.auto()
    LOOP = enum.auto()
    OTHER = enum.auto()  # it does not jump, and leaves the stack in a state that is not described


class Branch(NamedTuple):
    """A jump that depends on the top of the stack."""

    target: int  # an offset
    jumps_if: bool | None  # None if the test is for something other than truth
    keeps_value: bool  # on the stack, if it jumps


class Step(NamedTuple):
    kind: Kind
    argument: Any = None


@dataclass(frozen=True)
class Listing:
    """The steps of one code object. An instruction becomes any number of steps, which all have its offset."""

    steps: list[Step]
    offsets: list[int]
    depths: list[int]  # how much each step's instruction deepens the stack, counted at its last step

    def index_of_target(self, offset: int) -> int:
        """The step at which a jump to this offset goes on."""
        return bisect.bisect_left(self.offsets, offset)

    def index_of_running(self, offset: int) -> int:
        """The step that a frame with this `f_lasti` is in."""
        return bisect.bisect_right(self.offsets, offset) - 1


_CACHED_LISTINGS = 1024  # a judgement: more functions than a job reads values in, and a bound for generated code
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
}
_SYMBOLS_IN_3_10 = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "MODULO": "%"}
# The NULL that newer versions push beside a callable is left out, as is what only serves the interpreter.
_IGNORED = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "KW_NAMES")
_FIXED = {
    "POP_TOP": [Step(Kind.POP)],
    "DUP_TOP": [Step(Kind.COPY, 1)],
    "ROT_TWO": [Step(Kind.SWAP, 2)],
    "ROT_THREE": [Step(Kind.SWAP, 3), Step(Kind.SWAP, 2)],
    "TO_BOOL": [Step(Kind.UNARY, bool)],
    "UNARY_NOT": [Step(Kind.UNARY, operator.not_)],
    "UNARY_NEGATIVE": [Step(Kind.UNARY, operator.neg)],
    "RETURN_VALUE": [Step(Kind.RETURN)],
    "YIELD_VALUE": [Step(Kind.YIELD)],
    "RAISE_VARARGS": [Step(Kind.RAISE)],
    "RERAISE": [Step(Kind.RAISE)],
    "CALL_FUNCTION_EX": [Step(Kind.CALL)],
    "CALL_FUNCTION_KW": [Step(Kind.CALL)],
    "CALL_KW": [Step(Kind.CALL)],
    "CONTAINS_OP": [Step(Kind.CALL)],
    "FOR_ITER": [Step(Kind.LOOP)],
    "SEND": [Step(Kind.LOOP)],
}
_VARIABLE = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)")  # twice in a name such as STORE_FAST_LOAD_FAST


@functools.lru_cache(maxsize=_CACHED_LISTINGS)
def listing_of(code: CodeType) -> Listing:
    listing = Listing([], [], [])
    instructions = list(dis.get_instructions(code))
    for before, instruction in zip([None, *instructions], instructions, strict=False):
        # 3.11 has PRECALL and then CALL, either of which may make the call. They become one step.
        is_second_half = before and before.opname == "PRECALL"
        for step in [] if is_second_half else _steps_of(instruction):
            listing.steps.append(step)
            listing.offsets.append(instruction.offset)
            listing.depths.append(0)
        if listing.depths:
            listing.depths[-1] += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    return listing


def _steps_of(instruction: dis.Instruction) -> list[Step]:
    name, value = instruction.opname, instruction.argval
    if name in _IGNORED:
        return []
    if name in _FIXED:
        return _FIXED[name]
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return [Step(Kind.CONSTANT, value)]
    if name == "RETURN_CONST":
        return [Step(Kind.CONSTANT, value), Step(Kind.RETURN)]
    if actions := _VARIABLE.findall(name):
        variables = value if isinstance(value, tuple) else (value,)
        return [Step(Kind[action], variable) for action, variable in zip(actions, variables, strict=False)]
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return [Step(Kind.ATTRIBUTE, value)]
    if name in ("PRECALL", "CALL", "CALL_FUNCTION", "CALL_METHOD"):
        return [Step(Kind.CALL, value)]
    if name in ("COPY", "SWAP"):
        return [Step(Kind[name], value)]
    if "JUMP" in name and "_IF_" in name:
        jumps_if = {"TRUE": True, "FALSE": False}.get(name.removesuffix("_OR_POP").rpartition("_")[2])
        return [Step(Kind.BRANCH, Branch(value, jumps_if, keeps_value=name.endswith("_OR_POP")))]
    if name.startswith("JUMP"):
        return [Step(Kind.JUMP, value)]
    symbol = _symbol_of(instruction)
    return [Step(Kind.BINARY, _OPERATORS[symbol]) if symbol in _OPERATORS else Step(Kind.OTHER)]


def _symbol_of(instruction: dis.Instruction) -> str | None:
    """The operator of a comparison or of arithmetic, such as `<=`."""
    if instruction.opname == "COMPARE_OP":
        return instruction.argval
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr
    return _SYMBOLS_IN_3_10.get(instruction.opname.removeprefix("BINARY_"))
