"""oomdoc's side of the guard: the folders, variables and gate of one guarded run, and what it was kept from doing."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from oomdoc.guard import trackers
from oomdoc.guard.bytecode import keep_libraries_bytecode
from oomdoc.guard.caches import download_caches, is_hub_ref
from oomdoc.guard.family import Family
from oomdoc.guard.rules import Rules
from oomdoc.guard.shadow import Shadow
from oomdoc.guard.stopped import Prevented
from oomdoc.system import scratch, startup
from oomdoc.system.errors import MeasureError
from oomdoc.system.units import MIB

# A Unix socket's path holds 108 bytes, and multiprocessing or Ray add up to about 70 to TMPDIR.
_LONGEST_SCRATCH_PARENT = 16
_FULL_DISK_BYTES = MIB  # free: a write that failed may have left a few blocks

_SHARED_MEMORY = Path("/dev/shm")
_DRIVERS_SHARED_MEMORY = ("/dev/shm/cuda.*", "/dev/shm/nccl-*")

# Compilers cache timings and kernels chosen for the device, which would mislead a later real run.
_PRIVATE_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "kernels",
    "CUDA_CACHE_PATH": "cuda",
    # These two are quick to fill again.
    "HF_MODULES_CACHE": "modules",
    "HF_XET_CACHE": "xet",
}
_REMOTE_CACHES_OFF = {
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
}
# The Hub's faster clients are native code. Without them it downloads from Python, where the guard can tell a read.
_PLAIN_DOWNLOADS = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0"}


class Guard:
    """Keeps one run from harming anything: a worker with its trials, or a simulated script.

    `Launch` makes it, and starts the run's first process with its `environment()`. Each trial lies between
    `start_trial` and `end_trial`. `prevented()` may be asked at any time, and `close` ends whatever still runs.
    What the run writes goes to `folder`, which mirrors the file system from its root.
    """

    def __init__(self, allow_network: bool = False, allow_uploads: bool = False) -> None:
        self._allows_network, self._allows_uploads = allow_network or allow_uploads, allow_uploads
        self._project, self._lock = Path.cwd(), threading.Lock()
        self._changes: dict[str, int] = {}
        self._stopped: dict[tuple[str, str], None] = {}
        self._edited: set[str] = set()  # by oomdoc, and so no change of the job's
        self._caches: list[str] = []
        self._cleanup = contextlib.ExitStack()
        self.full_folder: Path | None = None  # the temporary one, if its disk was full when a trial ended
        parents = _temporary_folders()
        short = [parent for parent in parents if len(os.fsencode(parent)) <= _LONGEST_SCRATCH_PARENT]
        self._shadow = Shadow(scratch.make_folder("virtual-", parents[0]))
        self._scratch = scratch.make_folder("", (short or parents)[0])
        self.folder = self._shadow.files
        self._gate_path = self._scratch / ".gate"
        self._family = Family(str(self._gate_path))
        self._shared_memory: Path | None = None
        try:
            self.folder.mkdir()
            self._open_gate()
            self._make_shared_memory()
        except OSError as error:
            self.close(keep=False)
            raise MeasureError(f"Cannot set up the guard: {error}. Set TMPDIR to a short path with room.") from None

    def environment(self, also_writable: Sequence[Path] = ()) -> dict[str, str]:
        """The variables to add to the environment of a process, apart from the library to preload."""
        self._caches = list(download_caches(self._cleanup))
        own_folders = map(os.path.realpath, filter(None, (self._scratch, self._shared_memory, *also_writable)))
        writable = [*own_folders, *_mps_files(), *_DRIVERS_SHARED_MEMORY]
        return {
            "OOMDOC_SHADOW": str(self._shadow.folder),
            "OOMDOC_WRITABLE": _path_list(writable),
            "OOMDOC_CACHES": _path_list(self._caches),
            "OOMDOC_SHARED_MEMORY": str(self._shared_memory or ""),
            "OOMDOC_GATE": str(self._gate_path),
            "OOMDOC_FIRST_PID": "",  # which that process fills in
            "OOMDOC_ALLOW_NETWORK": str(int(self._allows_network)),
            "OOMDOC_ALLOW_UPLOADS": str(int(self._allows_uploads)),
            **startup.variables(),
            "TMPDIR": str(self._scratch),
            **{name: str(self._scratch / folder) for name, folder in _PRIVATE_CACHES.items()},
            **_REMOTE_CACHES_OFF,
            **({} if self._allows_uploads else _PLAIN_DOWNLOADS),
            **trackers.variables(self._scratch),
        }

    def start_trial(self, number: int, edited_files: Mapping[str, bytes]) -> None:
        """Make the shadow and the TMPDIR that `inside.enter_trial` moves to, so that no trial resumes from another.

        The trial will find the `edited_files` in place of the real ones.
        """
        shadow, temporary = self._shadow.of_trial(number), self._scratch / str(number)
        try:
            for folder in (shadow.folder, shadow.files, *self._folders_of_trial(number)):
                folder.mkdir()
            shadow.inherit(self._shadow)
            for path, content in edited_files.items():
                self._edited.add(shadow.lay_over(path, content))
        except OSError as error:
            raise MeasureError(f"Cannot make a trial's folder: {error}. Set TMPDIR to one with free space.") from None
        with contextlib.suppress(OSError):  # Windows may refuse a symlink, but nothing is loaded before a trial there
            for made_while_loading in self._scratch.glob("[!0-9]*"):
                (temporary / made_while_loading.name).symlink_to(made_while_loading)

    def end_trial(self, number: int, workers: Collection[int]) -> None:
        """Kill the processes that it left behind, other than a worker that ran it itself, and remove its folders."""
        self._family.end(number, spared=workers)
        shadow = self._shadow.of_trial(number)
        self._read(shadow)
        keep_libraries_bytecode(shadow)
        for folder in (shadow.folder, *self._folders_of_trial(number)):
            scratch.remove(folder)

    def prevented(self) -> Prevented:
        self._read(self._shadow)
        with self._lock:
            files = sorted(self._changes, key=lambda path: (not Path(path).is_relative_to(self._project), path))
            return Prevented(tuple(files), sum(self._changes.values()), tuple(self._stopped))

    def diverted(self) -> tuple[str, ...]:
        return self.prevented().files

    def explain_failure(self) -> list[str]:
        """What to tell the user of a job that failed, if the guard or its disk may be why."""
        notes = self.prevented().stopped_notes(has_failed=True)
        if self.full_folder:
            notes.append(
                f"{self.full_folder} is full, and all that a trial or a simulated run writes goes there. "
                "Free some space, or set TMPDIR to a folder with room."
            )
        return notes

    def close(self, keep: bool) -> None:
        """End the run and remove its folders, except for the diverted files if there are some and `keep` is set."""
        self._family.end()
        self._cleanup.close()
        scratch.remove(self._scratch)
        keep_libraries_bytecode(self._shadow)
        if self.diverted() and keep:  # in this order: reading the shadow keeps its list of files for later
            scratch.keep(self._shadow.folder)
        else:
            scratch.remove(self._shadow.folder)

    def _open_gate(self) -> None:
        if sys.platform == "linux":
            from oomdoc.guard.gate import Gate

            open_paths = [str(self._shadow.folder), str(self._scratch), *_mps_files()]
            rules = Rules(self._family, open_paths, self._allows_network, self._note)
            self._cleanup.callback(Gate(self._gate_path, rules).close)

    def _make_shared_memory(self) -> None:
        """Make a private folder in RAM. Without one, the run's shared memory is diverted like any file."""
        with contextlib.suppress(MeasureError):
            self._shared_memory = scratch.make_folder("", _SHARED_MEMORY) if _SHARED_MEMORY.is_dir() else None
        if self._shared_memory:
            self._cleanup.callback(scratch.remove, self._shared_memory)

    def _folders_of_trial(self, number: int) -> list[Path]:
        return [folder / str(number) for folder in (self._scratch, self._shared_memory) if folder]

    def _note(self, kind: str, what: str) -> None:
        with self._lock:
            self._stopped[kind, what] = None

    def _read(self, shadow: Shadow) -> None:
        """Add a shadow's changes and stopped calls to the run's totals, and note a full disk."""
        for folder in (self._shadow.folder.parent, self._scratch.parent):
            with contextlib.suppress(OSError):
                if shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
                    self.full_folder = folder
        for kind, what in shadow.stopped():
            self._note(kind, what)
        for path, size in shadow.changes().items():
            is_librarys_doing = any(is_hub_ref(path, cache) for cache in self._caches)
            if not is_librarys_doing and path not in self._edited:
                with self._lock:
                    self._changes[path] = max(size, self._changes.get(path, 0))


def _mps_files() -> list[str]:
    """The files by which the driver meets NVIDIA's Multi-Process Service, if it runs. Their folder may hold others."""
    folder = Path(os.path.realpath(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"))
    with contextlib.suppress(OSError):
        if (folder / "control").is_socket():
            return [str(folder / name) for name in ("control", "control_privileged", "control_lock", "log")]
    return []


def _path_list(paths: Iterable[str]) -> str:
    """Join paths for a variable. One with a colon is left out: its first half would open another folder to writes."""
    return os.pathsep.join(path for path in paths if os.pathsep not in path)


def _temporary_folders() -> list[Path]:
    """The temporary folders, best first. One in the project comes last: a script may search it for a checkpoint."""
    usual = [Path(name).resolve() for name in ("/tmp", "/var/tmp") if os.access(name, os.W_OK)]
    folders = [Path(tempfile.gettempdir()).resolve(), *usual]
    return sorted(folders, key=lambda folder: folder.is_relative_to(Path.cwd()))
