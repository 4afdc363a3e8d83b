"""`oomdoc gpus`: print the catalogue of cards."""

from oomdoc.system.units import format_bytes


def gpus() -> None:
    """List the cards that can be simulated."""
    from rich.console import Group

    from oomdoc.record.cards import DEFAULT_CARD, catalogue
    from oomdoc.reports.sections import columns, heading, text
    from oomdoc.reports.terminal import show

    rows = [
        [
            card.name,
            f"~{format_bytes(card.total_bytes)}" if card.is_estimate else format_bytes(card.total_bytes),
            format_bytes(card.context_bytes),
            card.capability_text,
            "the default" if card.name == DEFAULT_CARD else "",
        ]
        for card in sorted(catalogue(), key=lambda card: card.total_bytes)
    ]
    header = [heading(title) for title in ("card", "memory", "CUDA's part", "capability", "")]
    hint = text(
        "~ marks an estimate. Pick one with --gpu 3090, or by the name that nvidia-smi prints. "
        "For another, pick a similar one and add --memory.",
        "dim",
    )
    show(Group(columns("lrrrl", [header, *rows]), hint))
