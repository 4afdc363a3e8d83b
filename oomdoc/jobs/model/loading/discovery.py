"""Which of the things in a file is the model."""

import ast
import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.construction import missing_arguments
from oomdoc.jobs.model.loading.excerpts import Site, sites
from oomdoc.jobs.model.loading.importing import Source
from oomdoc.jobs.model.moving import has_weights
from oomdoc.system.errors import UsageError

_MODEL_LIBRARIES = ("torchvision.models", "timm", "transformers", "torch.hub", "segmentation_models_pytorch", "peft")
_NOT_MODELS = ("torch.nn.modules.loss", "torchvision.transforms", "torchmetrics", "timm.data", "timm.loss")
_NOT_MODEL_WORDS = ("loss", "criterion", "tokenizer", "config", "processor", "trainer", "arguments", "optim", "sched")
_KEEP_A_MODEL = ("to", "cuda", "cpu", "train", "eval", "half", "float", "apply")
_USUAL_NAMES = ("model", "net", "network")


@dataclass(frozen=True)
class Found:
    name: str
    value: Any  # an instance, a class or a factory
    site: Site | None = None  # where the file builds it


class Finder:
    """Picks out the model among the instances, classes and factories of an imported file.

    The loader in target.py makes one after the import. It calls `find` if the target names nothing in the file, and
    `site_of` if it does. A maker is a class of module or a factory that the file defines.
    """

    def __init__(self, source: Source, target: str) -> None:
        self._source = source
        self._target = target
        self._namespace = source.namespace
        self._nodes = {
            node.name: node
            for node in source.tree.body
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name in self._namespace
        }
        self._makers = {name for name in self._nodes if _is_module_class(self._namespace[name])}
        while found := {name for name in set(self._nodes) - self._makers if self._is_factory(name)}:
            self._makers |= found
        self._calls = [site for site in sites(source) if getattr(site.scope, "name", None) not in self._makers]
        self._sites = [site for site in self._calls if self._makes_a_model(site.call.func) and not _only_wraps(site)]

    def find(self, has_arguments: bool) -> Found:
        """Prefer an instance, then the call with which a script builds its model, then a class or a factory."""
        definitions = self._outermost_definitions()
        instances = self._outermost_instances(definitions)
        built = self._built_by_script() or self._called_the_model(definitions)
        for statement, error in self._source.skipped:  # or some part of the model would pass for it
            methods = {getattr(member, "name", "") for member in getattr(statement, "body", ())}
            undefined_names = set(_USUAL_NAMES) - self._namespace.keys()
            is_the_model = not built and scripts.assigned_in(statement) & undefined_names
            if is_the_model or methods & {"forward", "training_step"}:
                raise error
        if instances and not has_arguments and not (built and self._has_failed(built.variable)):
            name = self._one_of(list(instances))
            return Found(name, instances[name])
        if built:
            return Found(ast.unparse(built.call.func), scripts.resolve(built.call.func, self._namespace), built)
        if not definitions and not instances:
            raise self._nothing_found()
        name = self._one_of(definitions or list(instances))
        return Found(name, self._namespace[name], self.site_of(name))

    def site_of(self, name: str) -> Site | None:
        return next((site for site in self._sites if ast.unparse(site.call.func) == name), None)

    def _one_of(self, names: list[str]) -> str:
        names = [name for name in names if name.lower() in _USUAL_NAMES] or names
        if len(names) > 1:
            raise UsageError(
                f"{self._target} holds several models: {', '.join(names)}. Name one, like {self._target}:{names[0]}"
            )
        return names[0]

    def _nothing_found(self) -> BaseException:
        if self._source.skipped:
            return self._source.skipped[0][1]
        return UsageError(
            f"Found no torch.nn.Module in {self._target}. Name it, like {self._target}:NAME, or define build_model(). "
            f"If it is a training script: oomdoc fit {self._target}"
        )

    def _has_failed(self, variable: str | None) -> bool:
        """Whether a line that builds or changes this variable had to be skipped."""
        return any(variable in scripts.assigned_in(statement) for statement, _ in self._source.skipped)

    def _built_by_script(self) -> Site | None:
        """Where a training script makes its one model."""
        candidates = [site for site in self._sites if not self._is_passed_on(site) and self._source.is_script]
        usual = [site for site in candidates if site.variable in _USUAL_NAMES]
        trained = [site for site in usual if scripts.calls_training(site.scope, self._source.trainers)]
        if usual:
            return (trained or usual)[0]
        return candidates[0] if len(candidates) == 1 else None

    def _called_the_model(self, definitions: list[str]) -> Site | None:
        """Where a script gets its `model` from elsewhere, as in `models.__dict__[args.arch]()` or `build(cfg)`."""
        made = (site for site in self._calls if site.variable not in scripts.names_in(site.call))
        site = next((site for site in made if site.variable in _USUAL_NAMES), None)
        if not site or not self._source.is_script:
            return None
        # Asked last, since it builds each definition.
        return site if all(_is_weightless(self._namespace[name]) for name in definitions) else None

    def _is_passed_on(self, site: Site) -> bool:
        """Whether it only makes a part of what another site builds."""
        for other in self._sites:
            if other is site:
                continue
            if any(node is site.call for node in ast.walk(other.call)):
                return True
            makes_another_variable = other.scope is site.scope and other.variable != site.variable
            if makes_another_variable and site.variable in scripts.names_in(other.call):
                return True
        return False

    def _outermost_instances(self, definitions: list[str]) -> dict[str, nn.Module]:
        """The modules with weights that are no part of another, by name. If some have an optimizer, only those."""
        items = reversed(self._namespace.items())
        found = {
            id(value): (name, value) for name, value in items if isinstance(value, nn.Module) and has_weights(value)
        }
        inner = {id(part) for _, module in found.values() for part in module.modules() if part is not module}
        instances = {name: module for key, (name, module) in reversed(found.items()) if key not in inner}
        optimizers = [value for value in self._namespace.values() if isinstance(value, torch.optim.Optimizer)]
        optimised = {id(weight) for optimizer in optimizers for weight in optimizer.param_groups[0]["params"]}
        trained = {name: module for name, module in instances.items() if optimised & set(map(id, module.parameters()))}
        if trained:
            return trained
        # A block that is tried out, or a backbone, is not the network that is made of it.
        classes = [name for name in definitions if _is_module_class(self._namespace[name])]
        for name in classes:
            if not any(isinstance(module, self._namespace[name]) for module in instances.values()):
                site = self.site_of(name)
                passed_names = scripts.names_in(site.call) if site else set()
                used_names = scripts.names_in(self._nodes[name])
                instances = {
                    key: module
                    for key, module in instances.items()
                    if key not in passed_names
                    and (key in _USUAL_NAMES or not used_names & {key, type(module).__name__})
                }
        return instances

    def _outermost_definitions(self) -> list[str]:
        """The names of the makers that no other maker uses."""
        uses = {name: scripts.names_in(self._nodes[name]) & self._makers - {name} for name in self._makers}
        outer = [name for name in self._nodes if name in uses and not any(name in used for used in uses.values())]
        if len(outer) > 1:
            outer = [name for name in outer if not _is_weightless(self._namespace[name])] or outer
            outer = [name for name in outer if not self._makes_only_a_part(name)] or outer
        # Among several, a network that is made of this file's blocks beats a block that nothing uses.
        composite = [name for name in outer if uses[name]]
        others = [self._namespace[name] for name in outer if name not in composite]
        return composite if len(composite) == 1 and all(missing_arguments(maker, {}) for maker in others) else outer

    def _makes_only_a_part(self, name: str) -> bool:
        site = self.site_of(name)
        return site is not None and self._is_passed_on(site)

    def _makes_a_model(self, callee: ast.expr) -> bool:
        name, value = ast.unparse(callee), scripts.resolve(callee, self._namespace)
        origin = str(getattr(value, "__module__", ""))
        if origin.startswith(_NOT_MODELS) or any(word in name.lower() for word in _NOT_MODEL_WORDS):
            return False
        return name in self._makers or _is_module_class(value) or origin.startswith(_MODEL_LIBRARIES)

    def _is_factory(self, name: str) -> bool:
        """Whether the function returns a model. It is only read, since calling it could do anything."""
        nodes = list(scripts.own_nodes(self._nodes[name]))
        assignments = [node for node in nodes if isinstance(node, ast.Assign)]

        def is_model(value: ast.expr | None, seen: frozenset[str] = frozenset()) -> bool:
            match value:
                case ast.Name(id=variable) if variable not in seen:
                    sources = (
                        assignment.value for assignment in assignments if ast.unparse(assignment.targets[0]) == variable
                    )
                    return any(is_model(source, seen | {variable}) for source in sources)
                case ast.IfExp(body=body, orelse=orelse):
                    return is_model(body, seen) or is_model(orelse, seen)
                case ast.Tuple(elts=[first, *_]):
                    return is_model(first, seen)
                case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _KEEP_A_MODEL:
                    return is_model(owner, seen)
            return isinstance(value, ast.Call) and self._makes_a_model(value.func)

        is_function = isinstance(self._nodes[name], ast.FunctionDef) and name not in self._source.trainers
        return is_function and any(is_model(node.value) for node in nodes if isinstance(node, ast.Return))


def _only_wraps(site: Site) -> bool:
    """Whether the call only wraps a model that another line made, as `DataParallel(model)` does."""
    is_wrapper = ast.unparse(site.call.func).endswith(("DataParallel", "DDP"))
    return is_wrapper and not any(isinstance(argument, ast.Call) for argument in site.call.args[:1])


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _is_weightless(maker: Any) -> bool:
    if maker.__name__.lower().endswith(("loss", "criterion")):
        return True
    with contextlib.suppress(Exception):
        return not has_weights(maker())
    return False
