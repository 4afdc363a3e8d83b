"""The settings of training frameworks: finding them, and overriding them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from oomdoc.compat import patches
from oomdoc.editing.sites import users_stack
from oomdoc.jobs.command.loaders import Loaders
from oomdoc.jobs.settings.switches import SETTING, Switch
from oomdoc.system import frames

Values = dict[str, Any]


@dataclass(frozen=True)
class Framework:
    points: tuple[patches.Point, ...]  # where its settings arrive
    settings: Mapping[str, Any]  # each with its default or, in a tuple, its choices; None if it only counts where given
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what a trial sets, whatever the script does
    has_attributes: bool = False  # the settings are the object's, not the call's keywords


_FRAMEWORKS = (
    Framework(
        patches.TRAINER_SETTINGS,
        {
            "per_device_train_batch_size": None,
            "per_device_eval_batch_size": None,
            "gradient_accumulation_steps": None,
            "gradient_checkpointing": False,
            "bf16": False,
            "fp16": False,
            "max_length": None,  # these two are TRL's
            "loss_type": None,
            "eval_accumulation_steps": 0,
            "fsdp": False,
            "optim": ("adafactor", "sgd", "adamw_8bit", "paged_adamw_8bit"),
        },
        fixed={"auto_find_batch_size": False, "push_to_hub": False},
        has_attributes=True,
    ),
    Framework(
        patches.LIGHTNING_SETTINGS,
        {"accumulate_grad_batches": 1, "precision": ("bf16-mixed", "16-mixed"), "strategy": ("fsdp",)},
    ),
    Framework(patches.FABRIC_SETTINGS, {"precision": ("bf16-mixed", "16-mixed")}),
    Framework(patches.ACCELERATE_SETTINGS, {"gradient_accumulation_steps": 1, "mixed_precision": ("bf16", "fp16")}),
)


def follow_frameworks(overridden: Mapping[Switch, Any], found: list[Switch], loaders: Loaders) -> None:
    """Patch each framework as it is imported, to add its settings to `found` and override them."""

    def configure(framework: Framework, original: Callable[..., Any], made: Any, /, *args: Any, **kwargs: Any) -> Any:
        values = vars(made) if framework.has_attributes else kwargs
        owner = type(made).__name__
        # Only the first framework's settings count, since a Trainer makes an Accelerator.
        if not any(switch.kind == SETTING and switch.owner != owner for switch in found):
            found.extend(_switches(framework, owner, values))
        values.update({switch.spelling: value for switch, value in overridden.items() if switch.owner == owner})
        values.update(framework.fixed)
        return original(made, *args, **kwargs)

    def adopt(make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        loaders.adopt(loader, loader.bs)

    patches.FASTAI_LOADER.wrap_on_import(adopt)
    for framework in _FRAMEWORKS:
        for point in framework.points:
            point.wrap_on_import(functools.partial(configure, framework))


def _switches(framework: Framework, owner: str, values: Values) -> list[Switch]:
    places = tuple(filter(None, [frames.users_place()]))
    site = next(iter(users_stack()), None)
    switches = []
    for name, default in framework.settings.items():
        choices = default if isinstance(default, tuple) else ()
        value = values.get(name)
        if value is None and not choices:
            value = default
        if value is not None or choices:
            shown = value if isinstance(value, int) else str(getattr(value, "value", value))  # of an enum
            switches.append(Switch(SETTING, name, shown, places, choices=choices, owner=owner, site=site))
    return switches
