"""The terminal's tables of stages and of the frontier."""

from oomdoc.record.schema import Record
from oomdoc.reports import frontier, sections, stages
from oomdoc.reports.sections import Section, columns, heading, indented, text
from oomdoc.system.units import format_bytes

_LINE_CELLS = 80  # a standard terminal's width
_NAME_CELLS = 44  # what a row has room for beside its figure, bar and share
_VERBOSE_ROWS = 12


def by_stage(record: Record, verbose: bool, count: int) -> Section:
    """Show the first `count` rankings of the model's stages: each as one line, or with `verbose` as a table."""
    for ranking in stages.rankings(record)[:count]:
        if not verbose:
            line = text(ranking.sentence(_LINE_CELLS))
            line.stylize("bold", 0, len(ranking.title) + 1)
            yield line
            continue
        yield heading(ranking.title)
        rows = []
        for part in ranking.parts[:_VERBOSE_ROWS]:
            name = sections.shortened(part.name, _NAME_CELLS)
            rows.append((name, format_bytes(part.bytes), sections.bar(part.share), f"{part.share:.0%}"))
        yield columns("lrlr", rows)


def frontier_table(record: Record) -> Section:
    points = frontier.points(record)
    if not points:
        return
    sizes = [f"At {frontier.axis(record)}", *map(frontier.size, points)]
    batches = [text("largest batch"), *(heading(frontier.batch(point)) for point in points)]
    yield columns("l" + "r" * len(points), [sizes, batches])
    if footnote := frontier.footnote(record):
        yield indented(text(footnote, "dim"))
