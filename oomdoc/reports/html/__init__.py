"""The report as one web page that needs no network."""

import base64
import functools
import hashlib
import shlex
from importlib import resources

import jinja2

from oomdoc.record.schema import Record
from oomdoc.reports import cards, evidence, fixes_wording, frontier, left_out, stages, wording
from oomdoc.reports.html import bars, curve, icicle, palette, summary, timeline
from oomdoc.reports.paths import with_short_paths
from oomdoc.system.units import format_bytes, format_shape

MAX_FULL_OTHERS = 16  # further ranks get their verdict alone, so that a log of thousands stays a small page
_STYLES = ("page.css", "charts.css")
_SCRIPTS = ("timeline.js", "icicle.js")


def page(record: Record) -> str:
    script = _static(_SCRIPTS)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _templates().get_template("page.html")
    content = template.render(
        record=with_short_paths(record),
        max_full_others=MAX_FULL_OTHERS,
        style=_static(_STYLES),
        script=script,
        script_hash=script_hash,
    )
    return wording.printable(content)


def _static(names: tuple[str, ...]) -> str:
    folder = resources.files(__name__) / "static"
    return "".join((folder / name).read_text(encoding="utf-8") for name in names)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        wording=wording,
        evidence=evidence,
        fixes_wording=fixes_wording,
        cards=cards,
        frontier=frontier,
        curve=curve,
        stages=stages,
        left_out=left_out,
        summary=summary,
        bars=bars,
        timeline=timeline,
        icicle=icicle,
        palette=palette,
    )
    environment.filters.update(
        bytes=format_bytes,
        shape=format_shape,
        command_line=shlex.join,
        percent=lambda share: f"{share * 100:.2f}%",
        rough_percent=bars.rough_percent,
    )
    return environment
