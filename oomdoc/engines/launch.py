"""The environment that starts a process on an engine."""

import os
from collections.abc import MutableMapping
from pathlib import Path

from oomdoc.engines.engine import Engine
from oomdoc.engines.virtual import build
from oomdoc.guard import native
from oomdoc.guard.outside import Guard
from oomdoc.record.options import Options
from oomdoc.system.compiling import prepended


def keep_native_allocator(environment: MutableMapping[str, str]) -> None:
    """Switch any setting of cudaMallocAsync back to torch's own allocator, since only that one keeps a history."""
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if name in environment:
            environment[name] = environment[name].replace("cudaMallocAsync", "native")


class Launch:
    """The environment for a child process on an engine, and the write guard around that process.

    Whoever starts a worker, a script or pytest's child makes one, starts the process with `environment`, and calls
    `close` once it has ended. Under the guard, whatever the process writes outside `scratch` is diverted, and it
    reaches nothing outside.
    """

    def __init__(self, engine: Engine, scratch: Path, options: Options, is_guarded: bool = True) -> None:
        device_variables = engine.environment()
        self.environment = dict(os.environ)
        keep_native_allocator(self.environment)
        self.guard = Guard(options.allow_network, options.allow_uploads) if is_guarded else None
        if self.guard:
            engine.prepare_machine()
            writable = [scratch, build.library_folder()] if device_variables else [scratch]
            self.environment |= self.guard.environment(writable)
            if libraries := native.libraries():
                self.environment["LD_PRELOAD"] = prepended("LD_PRELOAD", *libraries)
        self.environment |= device_variables  # which preload the guard too

    def close(self, keep_output: bool) -> None:
        if self.guard:
            self.guard.close(keep_output)
