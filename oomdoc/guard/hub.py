"""Stop writes to the Hugging Face Hub before they start, with the answers that let a script go on."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from oomdoc.compat import guarding
from oomdoc.compat.patches import Point
from oomdoc.guard.uploads import Function, refusal

_COMMITS = ("create_commit", "upload_file", "upload_folder")
_OTHER_WRITES = ("upload_large_folder", "preupload_lfs_files", "create_branch", "batch_bucket_files")


class HubGuard:
    """Replaces huggingface_hub's writing functions with ones that note the upload and pretend to succeed.

    inside.py makes one as a guarded Python starts, unless uploads are allowed. It takes effect when the library is
    imported.
    """

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._repositories: set[str] = set()  # which the script believes that it has created
        answers = {"create_repo": self._create_repo, **dict.fromkeys(_COMMITS, self._commit)}
        for name, answer in (answers | dict.fromkeys(_OTHER_WRITES, self._skip)).items():
            for owner in (guarding.HUB_API, f"{guarding.HUB_API}:HfApi"):  # the module holds bound methods
                Point(owner, name).wrap_on_import(answer)
        guarding.HUB_CARD_LOAD.wrap_on_import(self._download_card)
        for point in guarding.XET_UPLOADS:
            point.wrap_on_import(self._refuse)

    def _skip(self, _: Function, *args: Any, **kwargs: Any) -> None:
        self._note(f"{_repository(args, kwargs)} on the Hub")

    def _create_repo(self, create: Function, *args: Any, **kwargs: Any) -> Any:
        self._skip(create, *args, **kwargs)
        url = sys.modules[guarding.HUB_API].RepoUrl(_url(args, kwargs))
        self._repositories.add(url.repo_id)
        return url

    def _commit(self, commit: Function, *args: Any, **kwargs: Any) -> Any:
        self._skip(commit, *args, **kwargs)
        oid = "0" * 40
        result = sys.modules[guarding.HUB_API].CommitInfo(
            commit_url=f"{_url(args, kwargs)}/commit/{oid}", commit_message="", commit_description="", oid=oid
        )
        if not kwargs.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    def _download_card(self, download: Function, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        """Look only locally for the card of a repository that was never really created.

        `push_to_hub` expects a new repository to lack a card, but not to be missing.
        """
        if repo_id in self._repositories:
            kwargs["local_files_only"] = True
        return download(repo_id, *args, **kwargs)

    def _refuse(self, *_: Any, **__: Any) -> None:
        """Refuse an upload by Xet, which works in native code, past `HttpGuard`."""
        self._note(upload := "files to the Hub's storage")
        raise refusal(upload)


def _repository(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return str(kwargs.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), "a repository"))


def _url(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Make up the repository's URL. A bare name gets the owner "user", since only the Hub knows the real one."""
    repository, kind = _repository(args, kwargs), kwargs.get("repo_type") or "model"
    parts = [sys.modules["huggingface_hub.constants"].ENDPOINT, "" if kind == "model" else f"{kind}s"]
    return "/".join(filter(None, [*parts, "" if "/" in repository else "user", repository]))
