"""Plain programs on the virtual device: the independent check of oomdoc's figures."""

import os
import subprocess
import sys
import textwrap

from oomdoc.engines.virtual import build
from oomdoc.system.units import MIB


def as_real_gpu(total_mib=24576, context_mib=260, other_mib=0, **more):
    """The environment in which a program, oomdoc included, believes that the machine has a GPU.

    OOMDOC_CARD_QUIRKS names any of: old-driver, no-code, taken, withholds (1 GiB), spills, unified, no-fork.
    """
    return build.environment() | {
        "OOMDOC_CARD_NAME": "Test Card",
        "OOMDOC_CARD_TOTAL_BYTES": str(total_mib * MIB),
        "OOMDOC_CARD_CONTEXT_BYTES": str(context_mib * MIB),
        "OOMDOC_CARD_OTHER_BYTES": str(other_mib * MIB),
        **more,
    }


def run_plainly(code, cwd, **card):
    """What the code prints, run with nothing of oomdoc's Python in the process."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env=os.environ | as_real_gpu(**card),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
