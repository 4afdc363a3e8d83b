"""The terminal's tables of stages and of the frontier."""

from oomdoc.record.schema import Record
from oomdoc.reports import frontier, sections, stages
from oomdoc.reports.sections import Section, columns, heading, indented, text
from oomdoc.system.units import format_bytes

_LINE_CELLS = 80
_VERBOSE_ROWS = 12


def by_stage(record: Record, verbose: bool, count: int = 2) -> Section:
    for ranking in stages.rankings(record)[:count]:
        if not verbose:
            line = text(ranking.sentence(_LINE_CELLS))
            line.stylize("bold", 0, len(ranking.title) + 1)
            yield line
            continue
        yield heading(ranking.title)
        rows = [
            (sections.shortened(each.name, 44), format_bytes(each.bytes), sections.bar(each.share), f"{each.share:.0%}")
            for each in ranking.parts[:_VERBOSE_ROWS]
        ]
        yield columns("lrlr", rows)


def frontier_table(record: Record) -> Section:
    if not (points := frontier.points(record)):
        return
    sizes = [f"At {frontier.axis(record)}", *map(frontier.size, points)]
    batches = [text("largest batch"), *(heading(frontier.batch(each)) for each in points)]
    yield columns("l" + "r" * len(points), [sizes, batches])
    if footnote := frontier.footnote(record):
        yield indented(text(footnote, "dim"))
