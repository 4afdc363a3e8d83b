"""The kinds of thing that the guard keeps a job from doing, and how a report tells of them."""

from dataclasses import dataclass
from pathlib import Path

from oomdoc.system.units import first_few, format_bytes

CONNECTION = "connection"  # to a server or daemon
UPLOAD = "upload"  # an HTTP write from Python
CONTROL = "control"  # of another process or of the machine
COMMAND = "command"  # where there is no native guard
READ_ONLY_PROGRAM, UNSAFE_PROGRAM = "read-only program", "unsafe program"  # which bypass libc

_SENTENCES = {
    CONNECTION: "Connections outside the run were stopped ({}). --allow-network lets them through.",
    UPLOAD: "Uploads were stopped ({}). --allow-uploads lets them through.",
    CONTROL: "Other processes and the machine were left alone. Stopped: {}.",
    COMMAND: "Commands that oomdoc cannot guard on this machine were not run: {}.",
    READ_ONLY_PROGRAM: "Static or Go programs ran with your files read-only, and could write only to TMPDIR: {}.",
    UNSAFE_PROGRAM: (
        "Static or Go programs were not run, since this Linux has no Landlock to keep them from your files: {}. "
        "Use a build that is linked to libc, such as your distribution's."
    ),
}
_NAMED_IN_A_NOTE = 4  # a judgement, to keep a note short

_LONGEST_NAME = 30  # characters of a file's name that a note shows, so that two fit on a line


@dataclass(frozen=True)
class Prevented:
    """What would have happened without the guard."""

    files: tuple[str, ...] = ()  # written, renamed or deleted; the project's come first
    written_bytes: int = 0
    stopped: tuple[tuple[str, str], ...] = ()  # each with its kind

    def of_kind(self, kind: str) -> tuple[str, ...]:
        return tuple(what for its_kind, what in self.stopped if its_kind == kind)

    def notes(self) -> list[str]:
        """The notes for a report on trials, whose output is not kept."""
        all_names = dict.fromkeys(Path(path).name for path in self.files)
        names = first_few([name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}" for name in all_names])
        size = f"; {format_bytes(self.written_bytes)}" if self.written_bytes else ""
        discarded = f"Your files are untouched: what the code wrote or deleted was discarded ({names}{size})."
        return [discarded, *self.stopped_notes()] if self.files else self.stopped_notes()

    def stopped_notes(self, has_failed: bool = False) -> list[str]:
        """One note for each kind of thing stopped. After a failure they name the latest first, as a likely cause."""
        notes = []
        for kind, sentence in _SENTENCES.items():
            names = self.of_kind(kind)[::-1] if has_failed else self.of_kind(kind)
            notes += [sentence.format(first_few(names, _NAMED_IN_A_NOTE))] if names else []
        if notes and has_failed:
            notes[0] = f"oomdoc's guard may be why it failed. {notes[0]}"
        return notes
