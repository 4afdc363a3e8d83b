"""Apply rewrites to Python source with LibCST, which keeps its comments, spacing, line ends and encoding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from oomdoc.editing.keywords import with_keyword
from oomdoc.editing.rewrites import (
    HERE,
    RECEIVER,
    Extent,
    Hoist,
    NoSafeRewrite,
    Rewrite,
    SetKeyword,
    Substitute,
    Surround,
)

_CLASH = "two changes fall on the same lines"
_HOISTED = -0.5  # what is hoisted stands between a statement and the one before it
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.List, cst.Dict, cst.ListComp, cst.DictComp)


def rewritten(source: bytes, rewrites: Sequence[Rewrite]) -> bytes:
    """Apply the rewrites. Raises `NoSafeRewrite` if one does not find its code, or if two overlap."""
    return _rewritten(source, tuple(rewrites))


@functools.lru_cache(maxsize=64)  # a search asks often, and a long file takes a second
def _rewritten(source: bytes, rewrites: tuple[Rewrite, ...]) -> bytes:
    module, positions = _parsed(source)
    rewriter = _Rewriter(positions, rewrites)
    try:
        result = module.visit(rewriter)
    except (cst.ParserSyntaxError, cst.CSTValidationError):  # as where the user's own code in a template has comments
        raise NoSafeRewrite("the new code would be no valid Python") from None
    if rewriter.waiting:
        raise NoSafeRewrite(f"line {rewriter.waiting[0].at.line} is written in a way that oomdoc cannot change")
    return result.bytes


@functools.lru_cache(maxsize=16)
def _parsed(source: bytes) -> tuple[cst.Module, Mapping[cst.CSTNode, CodeRange]]:
    try:
        wrapper = MetadataWrapper(cst.parse_module(source), unsafe_skip_copy=True)
        return wrapper.module, wrapper.resolve(PositionProvider)
    except (cst.ParserSyntaxError, UnicodeError, SyntaxError, RecursionError):
        raise NoSafeRewrite("LibCST cannot read the file") from None


class _Part(NamedTuple):
    """New code, and the numbers of the first and last statements of its block that it stands for."""

    first: float
    last: float
    statements: Sequence[Any]


class _Rewriter(cst.CSTTransformer):
    """`rewritten` makes one for a single visit. Expressions are rewritten first, and then the blocks around them."""

    def __init__(self, positions: Mapping[cst.CSTNode, CodeRange], rewrites: Sequence[Rewrite]) -> None:
        self.waiting = list(dict.fromkeys(rewrites))  # two fixes may both add one import
        self._positions = positions
        self._lines = {rewrite.at.line for rewrite in rewrites}
        self._hoisted: list[tuple[Extent, cst.BaseStatement]] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.BaseStatement):
            return True
        extent = self._extent(node)
        return any(extent.line <= line <= extent.end_line for line in self._lines)

    def on_leave(self, original: Any, updated: Any) -> Any:
        if isinstance(original, cst.BaseExpression):
            return self._expression(self._extent(original), updated)
        if isinstance(original, cst.Module | cst.IndentedBlock):
            return updated.with_changes(body=self._block(original.body, updated.body))
        if isinstance(original, cst.SimpleStatementSuite) and self._is_split(original):  # as in `if x: y()`
            body = self._block([original], [cst.SimpleStatementLine(updated.body)])
            return cst.IndentedBlock(body, header=updated.trailing_whitespace)
        return updated

    def _extent(self, node: Any) -> Extent:
        first = last = node
        if isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar:  # whose brackets Python counts in
            first, last = node.lpar[-1], node.rpar[0]
        start, end = self._positions[first].start, self._positions[last].end
        return Extent(start.line, start.column, end.line, end.column)

    def _take(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        taken = list(filter(is_wanted, self.waiting))
        self.waiting = [rewrite for rewrite in self.waiting if rewrite not in taken]
        return taken

    def _expression(self, extent: Extent, node: Any) -> Any:
        rewrites = self._take(lambda rewrite: rewrite.at == extent and not isinstance(rewrite, Surround))
        for rewrite in sorted(rewrites, key=lambda rewrite: isinstance(rewrite, Substitute)):
            if isinstance(rewrite, SetKeyword):
                node = with_keyword(node, rewrite.name, rewrite.value)
            elif isinstance(rewrite, Hoist):
                value = node if extent.line != extent.end_line else node.with_changes(lpar=(), rpar=())
                assignment = cst.Assign([cst.AssignTarget(cst.Name(rewrite.name))], value)
                self._hoisted.append((extent, cst.SimpleStatementLine([assignment])))
                node = cst.Name(rewrite.name)
            elif rewrite.template == RECEIVER:
                node = node.func.value
            else:
                node = _filled_expression(rewrite.template, node)
        return node

    def _is_split(self, line: Any) -> bool:
        """Whether a line of simple statements has one that new lines go before or after."""
        surrounds = [rewrite for rewrite in self.waiting if isinstance(rewrite, Surround)]
        edges = {extent[:2] for rewrite in surrounds for extent in (rewrite.at, rewrite.last)}
        return any(self._extent(statement)[:2] in edges for statement in line.body)

    def _block(self, originals: Sequence[Any], updated: Sequence[Any]) -> list[Any]:
        numbers: dict[tuple[int, int], int] = {}  # of the statements, by where each starts
        parts = []
        for original, statement in zip(originals, updated, strict=True):
            pairs = [(original, statement)]
            if isinstance(statement, cst.SimpleStatementLine) and self._is_split(original):
                pairs = list(zip(original.body, _one_a_line(statement), strict=True))
            for old, new in pairs:
                extent = self._extent(old)
                number = numbers[extent[:2]] = len(numbers)
                hoisted = [pair for pair in self._hoisted if extent[:2] <= pair[0][:2] < extent[2:]]
                for pair in hoisted:
                    self._hoisted.remove(pair)
                    lines = _under_comments_of(new, [pair[1]])
                    parts.append(_Part(number + _HOISTED, number + _HOISTED, lines))
                    new = new.with_changes(leading_lines=())
                parts.append(_Part(number, number, [new]))
        ranges = []
        for surround in self._take(lambda rewrite: isinstance(rewrite, Surround) and rewrite.at[:2] in numbers):
            last = numbers[surround.last[:2]] + (_HOISTED if surround.keeps_last_out else 0)
            ranges.append((numbers[surround.at[:2]] + _HOISTED, last, surround.template))
        for first, last, template in sorted(ranges, key=lambda one: one[1] - one[0]):  # inner ones first
            parts = _surrounded(parts, first, last, template)
        return [statement for part in parts for statement in part.statements]


def _one_a_line(line: cst.SimpleStatementLine) -> list[cst.SimpleStatementLine]:
    """Split a line at its semicolons. The comments above stay above, and one at its end stays at the end."""
    bodies = [statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for statement in line.body]
    lines = [cst.SimpleStatementLine([statement]) for statement in bodies]
    lines[-1] = lines[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
    return _under_comments_of(line, lines)


def _under_comments_of(statement: Any, lines: Sequence[Any]) -> list[Any]:
    return [lines[0].with_changes(leading_lines=statement.leading_lines), *lines[1:]] if lines else []


def _surrounded(parts: list[_Part], first: float, last: float, template: str) -> list[_Part]:
    before = [part for part in parts if part.last < first]
    inside = [part for part in parts if first <= part.first and part.last <= last]
    after = [part for part in parts if part.first > last]
    statements = [statement for part in inside for statement in part.statements]
    if len(before) + len(inside) + len(after) != len(parts) or not statements:
        raise NoSafeRewrite(_CLASH)
    bare = [statements[0].with_changes(leading_lines=()), *statements[1:]]
    filled = cst.parse_module(template).visit(_Filler(cst.FlattenSentinel(bare))).body
    if not filled and after and after[0].statements:  # the comments above a removed statement stay
        head, *rest = after[0].statements
        head = head.with_changes(leading_lines=[*statements[0].leading_lines, *head.leading_lines])
        after[0] = after[0]._replace(statements=[head, *rest])
    return [*before, _Part(first, last, _under_comments_of(statements[0], filled)), *after]


def _filled_expression(template: str, node: Any) -> Any:
    """The template's expression with this one in it, in brackets only where they are needed."""
    is_enclosed = f"({HERE})" in template or f"({HERE}," in template or f", {HERE}" in template
    needs_brackets = isinstance(node, cst.Tuple) or not (is_enclosed or isinstance(node, _ATOMS))
    if needs_brackets and not node.lpar:
        node = node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    elif is_enclosed and not needs_brackets:
        node = node.with_changes(lpar=(), rpar=())
    return cst.parse_expression(template).visit(_Filler(node))


class _Filler(cst.CSTTransformer):
    """Puts an expression, or statements, where a template says HERE."""

    def __init__(self, code: Any) -> None:
        self._code = code

    def on_leave(self, original: Any, updated: Any) -> Any:
        found = original
        if isinstance(self._code, cst.FlattenSentinel):
            is_line = isinstance(original, cst.SimpleStatementLine) and isinstance(original.body[0], cst.Expr)
            found = original.body[0].value if is_line else None
        return self._code if isinstance(found, cst.Name) and found.value == HERE else updated
