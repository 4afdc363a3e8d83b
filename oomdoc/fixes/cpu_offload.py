"""Keep a diffusers pipeline on the host, and bring each model, or each layer, to the card only while it runs."""

import ast
from collections.abc import Iterator, Sequence

from oomdoc.editing.python_file import mentions
from oomdoc.editing.rewrites import RECEIVER, NoSafeRewrite, Rewrite
from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext
from oomdoc.fixes.scripts.training_step import innermost


class CpuOffload(Fix):
    title = "CPU offload"
    intrusiveness = 35
    saves = Saves.STATE
    library = "accelerate"
    subject = "offload"

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        edit = Edit("cpu_offload", self.title, "a little slower; the weights stay in RAM", same_results=True)
        return _variants(edit, script, "enable_model_cpu_offload")


class CpuOffloadByLayer(Fix):
    """A fix of its own, so that the other is tried together with the milder ones first."""

    title = "CPU offload by layer"
    intrusiveness = 58
    saves = Saves.STATE
    library = "accelerate"
    subject = "offload"

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        edit = Edit("cpu_offload", self.title, "many times slower; the weights stay in RAM", same_results=True)
        return _variants(edit, script, "enable_sequential_cpu_offload")


def _variants(edit: Edit, script: ScriptContext, method: str) -> Sequence[Edit]:
    applies = script.is_inference and script.sites.pipelines and script.sites.pipeline_moves
    return [edit.by_rewrites(_offloading(script, method))] if applies else ()


def _offloading(script: ScriptContext, method: str) -> Iterator[Rewrite]:
    """Call the method in place of each `pipeline.to("cuda")`."""
    for stack in innermost(script.sites.pipeline_moves):
        file, call = script.code.call_of(stack, "to")
        statement = file.parent_of(call)
        if len([*call.args, *call.keywords]) != 1 or any(mentions(one, ".*(float|dtype).*") for one in call.args):
            raise NoSafeRewrite("the line that moves the pipeline also casts it")
        assert isinstance(call.func, ast.Attribute)
        pipeline = file.code_of(call.func.value)
        if isinstance(statement, ast.Expr):
            yield file.surround(statement, statement, f"{pipeline}.{method}()")
        elif not isinstance(statement, ast.Assign):
            raise NoSafeRewrite("the pipeline is moved in the midst of a line")
        elif (name := file.code_of(statement.targets[0])) == pipeline:
            yield file.surround(statement, statement, f"{name}.{method}()")
        else:
            yield file.substitute(call, RECEIVER)
            yield file.after(statement, f"{name}.{method}()")
