"""Keep the bytecode that a guarded Python compiled for installed packages, or every run would compile torch again."""

import contextlib
import os
import shutil
from pathlib import Path

from oomdoc.guard.shadow import Shadow, real_path
from oomdoc.system import frames


def keep_libraries_bytecode(shadow: Shadow) -> None:
    """Copy it from the shadow to where Python meant to write it. Python checks it against its source before use."""
    for compiled in shadow.files.glob("**/__pycache__/*.pyc"):
        target = Path(real_path(compiled.relative_to(shadow.files)))
        source = target.parents[1] / f"{target.name.partition('.')[0]}.py"
        has_real_source = source.is_file() and not (compiled.parents[1] / source.name).exists()
        if frames.origin_of(str(source)) == frames.USER or not has_real_source:
            continue
        with contextlib.suppress(OSError):
            target.parent.mkdir(exist_ok=True)
            draft = target.with_name(f"{target.name}.{os.getpid()}.{shadow.folder.name}")
            try:
                shutil.copyfile(compiled, draft)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
