"""What several findings share."""

from oomdoc.watcher.case import Case

NOTABLE_SHARE = 0.05  # of the peak. Curing a smaller fault would not even gain one sample in twenty


def referral(case: Case, sentence: str) -> str:
    """A sentence that sends the reader to `oomdoc fit`, which stands for `{fit}` in it. Empty in `probe` and `fit`."""
    return sentence.format(fit=f"`{case.fit_command}`") if case.fit_command else ""


def joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))
