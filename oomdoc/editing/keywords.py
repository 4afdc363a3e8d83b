"""Set or remove a call's keyword argument, in the layout that the call has."""

from typing import Any

import libcst as cst

_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def with_keyword(call: cst.Call, name: str, value: str | None) -> cst.Call:
    """Set the keyword to `value`, or remove it if that is None."""
    arguments = list(call.args)
    names = [argument.keyword.value if argument.keyword else None for argument in arguments]
    if name not in names:
        return call if value is None else _appended(call, cst.Arg(cst.parse_expression(value), cst.Name(name), _EQUALS))
    index = names.index(name)
    if value is not None:
        arguments[index] = arguments[index].with_changes(value=cst.parse_expression(value))
        return call.with_changes(args=arguments)
    removed = arguments.pop(index)
    if arguments and index == len(arguments):  # the one before takes over what leads to the closing bracket
        ending = {"comma": removed.comma, "whitespace_after_arg": removed.whitespace_after_arg}
        arguments[-1] = arguments[-1].with_changes(**ending)
    return call.with_changes(args=arguments)


def _appended(call: cst.Call, new: cst.Arg) -> cst.Call:
    """Add a last argument: on a line of its own, if the call has several lines."""
    if not call.args:
        return call.with_changes(args=[new])
    *earlier, last = call.args
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:  # only a lone one may go without
        last = last.with_changes(value=last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    gaps = [call.whitespace_before_args, *(_gap_after(argument) for argument in earlier)]
    breaks = [gap for gap in gaps if isinstance(gap, cst.ParenthesizedWhitespace)]
    gap: Any = _without_comments(breaks[-1]) if breaks else cst.SimpleWhitespace(" ")
    closing = _gap_after(last)
    if isinstance(closing, cst.ParenthesizedWhitespace):  # its comment stays with the old argument
        gap = closing.with_changes(last_line=gap.last_line, indent=gap.indent) if breaks else closing
        new = new.with_changes(comma=cst.Comma(whitespace_after=_without_comments(closing)))
    last = last.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace(""))
    return call.with_changes(args=[*earlier, last, new])


def _gap_after(argument: cst.Arg) -> Any:
    has_gap = isinstance(argument.whitespace_after_arg, cst.ParenthesizedWhitespace)
    if isinstance(argument.comma, cst.Comma) and not has_gap:
        return argument.comma.whitespace_after
    return argument.whitespace_after_arg


def _without_comments(gap: cst.ParenthesizedWhitespace) -> cst.ParenthesizedWhitespace:
    return gap.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
