"""The page that `--help` prints for a command: its flags in groups, by what they are for."""

from typing import Any

from typer.core import TyperCommand

# In the order of the page. A flag that is in no group is listed last, beside --help.
_GROUPS = {
    "The job": "-m --size --batch --vary --arg --input --image-size",
    "The card": "--gpu --gpus --ranks --memory --free --engine",
    "How the model runs": "--precision --optimizer --inference --generate --compile --ddp --fsdp",
    "Ways to save memory": (
        "--accumulate --checkpoint --chunked-loss --lora --lora-targets --quantize --static-cache --no-foreach "
        "--expandable-segments"
    ),
    "How much to try": "--budget --timeout --no-search --no-fixes --frontier",
    "Watching": "--steps --strict --every-step",
    "What passes": "--tolerance --max-memory --update",
    "What the job may reach": "--allow-network --allow-uploads",
    "Output": "--patch --json --html --snapshot --verbose",
}


class GroupedCommand(TyperCommand):
    """A command whose help groups its flags, and shows its arguments without their Python types.

    typer's own groups are boxes drawn by rich, which cut a long flag short at 80 columns.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[FLAGS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_flag = {
            parameter.opts[0]: parameter.get_help_record(ctx)
            for parameter in self.get_params(ctx)
            if parameter.param_type_name == "option"
        }
        sections: dict[str, list[Any]] = {"Arguments": self._arguments()}
        for title, flags in _GROUPS.items():
            sections[title] = [rows_by_flag.pop(flag) for flag in flags.split() if flag in rows_by_flag]
        sections["Other"] = list(rows_by_flag.values())
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[tuple[str, str]]:
        """The name and the help of each."""
        arguments: list[Any] = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        return [(argument.metavar, argument.help) for argument in arguments]
