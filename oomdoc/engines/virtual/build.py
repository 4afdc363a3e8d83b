"""Compile the virtual device into the user's cache, and say how to start a process on it."""

import functools
import importlib.util
import mmap
import re
import sys
from pathlib import Path

from oomdoc.engines.virtual import cudnn_stand_ins
from oomdoc.engines.virtual.stubs import stub_source
from oomdoc.guard import native
from oomdoc.system.compiling import CannotBuild, cached_folder, can_preload, compile_library, prepended
from oomdoc.system.errors import MeasureError

_SOURCES = Path(__file__).with_name("csrc")
_LIBRARY = "libcuda.so.1"
_ARENA_BYTES = 1 << 45  # as in memory.c
_MAP_NORESERVE = 0x4000  # Linux's flag for mmap
_GET_CUDA_TORCH = "Install a CUDA build, which needs no GPU: pip install --force-reinstall torch."
ROCM = (
    "this torch is built for AMD's ROCm, and oomdoc measures and simulates only NVIDIA's CUDA. Your torch is fine. "
    "`probe` can estimate a model's tensors, which are much the same on AMD: give your card's size with --memory."
)


class Unavailable(MeasureError):
    """The virtual device cannot start here."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The virtual GPU cannot start: {reason}")


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        raise MeasureError(f"PyTorch is not installed for {sys.executable}. Install it: pip install torch.")
    return Path(spec.origin).parent


def torch_cuda_version() -> tuple[int, int] | None:
    """The CUDA version that the installed torch was built for, found without importing it."""
    found = re.search(r"^cuda\b.*=\s*['\"](\d+)\.(\d+)", (torch_folder() / "version.py").read_text(), re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def is_rocm() -> bool:
    return bool(re.search(r"^hip\b.*=\s*['\"]", (torch_folder() / "version.py").read_text(), re.MULTILINE))


def environment() -> dict[str, str]:
    """The variables that put a new process on the virtual device, shadowing any real driver."""
    folder = library_folder()
    return {
        # The guard's libraries do nothing unless the process is also given a shadow folder to divert its writes to.
        "LD_PRELOAD": prepended("LD_PRELOAD", folder / _LIBRARY, *native.libraries()),
        "OOMDOC_DRIVER": str(folder / _LIBRARY),  # for a process whose shell script has set LD_PRELOAD anew
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", folder),
        "OOMDOC_CUDNN_HELPER": cudnn_stand_ins.helper_command(folder, torch_folder().parent),
        "CUDA_VISIBLE_DEVICES": "0",
        "OOMDOC_CARD_QUIRKS": "",  # with which the tests make the device act as a troubled real card
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        # These kernels allocate as the built-in ones do, and would cost seconds of compiling.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        # Compilers tune their kernels by timing them, which means nothing here: keep that from real runs.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "torchinductor_cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # no kernel is compiled, and each worker would import torch
    }


@functools.cache
def library_folder() -> Path:
    """The folder of the compiled device, which is built first if the cache lacks it. Raises `Unavailable`."""
    cuda_version = _check_platform()
    sources = sorted(path for path in _SOURCES.iterdir() if path.is_file())
    libraries = sorted(path for path in (torch_folder() / "lib").glob("lib*.so") if path.is_file())
    settings = f"{cuda_version} {[(path.name, path.stat().st_size) for path in libraries]}"
    fill = functools.partial(_compile, sources, libraries, cuda_version)
    generators = [Path(__file__).with_name(name) for name in ("stubs.py", "cudnn_stand_ins.py")]
    try:
        return cached_folder("device", [*sources, *generators], settings, fill)
    except CannotBuild as reason:
        raise Unavailable(str(reason)) from None


def _check_platform() -> int:
    """Raise if the device cannot run here. Returns torch's CUDA version as CUDA numbers it: 12080 for 12.8."""
    if is_rocm():
        raise Unavailable(ROCM)
    if not can_preload():
        raise Unavailable("it needs Linux with glibc. On Windows, run oomdoc inside WSL2.")
    version = torch_cuda_version()
    if not version:
        raise Unavailable(f"this torch is not built for CUDA. {_GET_CUDA_TORCH}")
    if version[0] not in (12, 13):
        raise Unavailable(f"this torch is built for CUDA {version[0]}. Install a torch for CUDA 12 or 13.")
    try:
        mmap.mmap(-1, _ARENA_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE).close()
    except OSError:
        raise Unavailable(
            "it needs 32 TiB of untouched address space. Lift `ulimit -v`, or set vm.overcommit_memory to 0."
        ) from None
    return version[0] * 1000 + version[1] * 10


def _compile(sources: list[Path], libraries: list[Path], cuda_version: int, folder: Path) -> None:
    c_files = [path for path in sources if path.suffix == ".c"]
    stubs = folder / "stubs.c"
    table = (_SOURCES / "calls.txt").read_text()
    stubs.write_text(stub_source(table, (path.read_text() for path in c_files), libraries))
    flags = [f"-DCUDA_VERSION={cuda_version}", f"-I{_SOURCES}"]
    compile_library(folder / _LIBRARY, [*c_files, stubs], flags)
    cudnn_stand_ins.compile_into(folder, torch_folder().parent, cuda_version, flags)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).symlink_to(_LIBRARY)
