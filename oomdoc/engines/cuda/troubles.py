"""Why torch cannot use a card that is there, from the error that CUDA gives."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Trouble:
    """A known error: the pattern of its text, and what to tell the user."""

    pattern: str
    cause: str
    cure: str


_MAX_QUOTED_CHARACTERS = 200  # of an unknown error. A judgement: enough for its first sentence
_OTHER_TORCH = "see https://pytorch.org/get-started/locally"
_TROUBLES = (
    Trouble(
        r"driver on your system is too old|driver version is insufficient",
        "NVIDIA's driver is too old for this torch, which is built for CUDA {cuda}",
        f"Update the driver, or install a torch for the CUDA version that nvidia-smi shows: {_OTHER_TORCH}.",
    ),
    Trouble(
        r"Error 80[34]|unsupported display driver|forward compatibility",
        "NVIDIA's driver and its libraries are of different versions",
        "After a driver update, restart the machine.",
    ),
    Trouble(
        r"no kernel image|invalid device function|unsupported toolchain",
        "this torch has no code for its compute capability, only for {capabilities}",
        f"Install a build that has (CUDA 12.6 for a card below 7.5, the newest for a new card): {_OTHER_TORCH}.",
    ),
    Trouble(
        r"busy or unavailable",
        "it is busy, as a card in exclusive mode is while another job has it",
        "nvidia-smi shows the job. Wait for it, or pick another card with CUDA_VISIBLE_DEVICES.",
    ),
    Trouble(
        r"out of memory",
        "it is too full for CUDA even to start",
        "nvidia-smi shows who holds it. Stop them, or pick another card with CUDA_VISIBLE_DEVICES.",
    ),
)

TUNING = "cudnn.benchmark is on: cuDNN takes what is free to try its algorithms in the first step, and can do with less"
CPU_TORCH = f"torch cannot use the GPU: this torch is built for the CPU only. Install a CUDA build: {_OTHER_TORCH}."


def explained(error_text: str, cuda_version: str, capabilities: list[int]) -> str:
    """The cause and the cure, in two sentences."""
    trouble = next((known for known in _TROUBLES if re.search(known.pattern, error_text)), None)
    if not trouble:
        first_line = error_text.strip().partition("\n")[0]
        first_sentence = first_line.split(". ")[0].rstrip(".")
        said = first_sentence[:_MAX_QUOTED_CHARACTERS]
        return f"torch cannot use the GPU: CUDA says “{said}”. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    listed = ", ".join(f"{capability / 10:.1f}" for capability in capabilities)
    return f"torch cannot use the GPU: {trouble.cause.format(cuda=cuda_version, capabilities=listed)}. {trouble.cure}"
