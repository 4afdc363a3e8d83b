"""Switch experiment trackers off, so that a trial leaves no run among the user's experiments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from oomdoc.compat import guarding


def variables(scratch: Path) -> dict[str, str]:
    """The environment variables that switch trackers off. Those that keep a log anyway get a folder in `scratch`."""
    return {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": str(scratch / "comet"),
        "CLEARML_OFFLINE_MODE": "1",
        "DVCLIVE_TEST": "1",
        "DVC_STUDIO_OFFLINE": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_MLFLOW_LOG_ARTIFACTS": "0",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (scratch / "mlruns").as_uri(),
        "MLFLOW_REGISTRY_URI": (scratch / "mlruns").as_uri(),
    }


def overrule_script() -> None:
    """Force trackers' `mode` to "disabled", and skip wandb's login.

    A script's own `mode="online"` would win over the variable, and then fail for want of its server.
    """
    for point in guarding.TRACKER_STARTS:
        point.wrap_on_import(_start_disabled)
    guarding.WANDB_LOGIN.wrap_on_import(lambda *_, **__: True)


def _start_disabled(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return start(*args, **{**kwargs, "mode": "disabled"})
