"""The download caches. They are guarded like any other folder, except while their own library is downloading."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from oomdoc.compat import guarding

_thread = threading.local()


def download_caches(cleanup: contextlib.ExitStack) -> Iterator[str]:
    """Yield the download caches of the installed libraries.

    Each is made if need be, since Landlock can only open a folder that exists. `cleanup` removes what was made among
    the user's own folders, unless a download has arrived there.
    """
    cache = _named("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    hugging_face = _named("HF_HOME") or cache / "huggingface"
    datasets = _named("HF_DATASETS_CACHE") or hugging_face / "datasets"
    folders = {
        "huggingface_hub": _named("HF_HUB_CACHE") or _named("HUGGINGFACE_HUB_CACHE") or hugging_face / "hub",
        # Not the cache of `datasets` as a whole: `map` may store what the model computed.
        "datasets": _named("HF_DATASETS_DOWNLOADED_DATASETS_PATH") or datasets / "downloads",
        "torch": (_named("TORCH_HOME") or cache / "torch") / "hub",
    }
    for library, folder in folders.items():
        folder = Path(os.path.realpath(folder))
        if importlib.util.find_spec(library) and not Path.cwd().is_relative_to(folder):
            for missing in (path for path in (*reversed(folder.parents), folder) if not os.path.exists(path)):
                if not missing.is_relative_to(os.path.realpath(cache)):  # other runs may be about to use that one
                    cleanup.callback(_remove_if_empty, missing)
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                yield str(folder)


def is_hub_ref(path: str, cache: str) -> bool:
    """Whether a file says which commit of a model to load. A trial fetches no weights, so it must not move that."""
    return Path(path).is_relative_to(cache) and "refs" in Path(path).relative_to(cache).parts[:-1]


def open_to_downloads(caches: Sequence[str], tell_native_guard: Callable[[bytes | None], None]) -> None:
    """Let the libraries' download functions really write to the caches, so that nothing is fetched twice."""
    listed = os.fsencode(os.pathsep.join(caches))

    def download(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier, _thread.caches = getattr(_thread, "caches", ()), caches
        tell_native_guard(listed)
        try:
            return function(*args, **kwargs)
        finally:
            _thread.caches = earlier
            tell_native_guard(listed if earlier else None)

    for point in guarding.DOWNLOADS:
        point.wrap_on_import(download)


def is_download(path: str) -> bool:
    """Whether this thread may really write there now. The native guard has the same rule in `guard_is_download`."""
    for cache in getattr(_thread, "caches", ()):
        if Path(path).is_relative_to(cache):
            return not (is_hub_ref(path, cache) and os.path.isfile(path) and not path.endswith(".tmp"))
    return False


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _named(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expandvars(os.path.expanduser(value))) if value else None
