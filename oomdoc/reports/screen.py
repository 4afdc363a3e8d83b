"""Keep a report to one screen."""

from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.text import Text

from oomdoc.reports.sections import Section

# A standard terminal's size.
_COLUMNS = 80
_LINES = 24


def first_that_fits(roomiest_first: Iterable[Section], above: Iterable[RenderableType] = ()) -> Section:
    """Choose the first form of a report that fits on one screen with what is `above` it, or else the last."""
    ruler = Console(width=_COLUMNS, force_jupyter=False)
    free_lines = _LINES - len(ruler.render_lines(Group(*above)))
    for section in roomiest_first:
        parts = list(section)
        if len(ruler.render_lines(Group(*parts))) <= free_lines:
            break
    return iter(parts)


def in_sequence(paragraphs: Iterable[Iterable[RenderableType]], is_spaced: bool) -> Section:
    """Chain the paragraphs that are not empty, with a blank line before each if `is_spaced`."""
    for paragraph in filter(None, map(list, paragraphs)):
        if is_spaced:
            yield Text()
        yield from paragraph
