"""The catalogue against the totals that CUDA has reported on real cards, on Linux."""

import pytest

from oomdoc.record.cards import find_card
from oomdoc.system.units import MIB

GITHUB = "https://github.com"
PXE_DEPLOY = f"{GITHUB}/itter81/pxe-ai-model-deploy/blob/858817033abad373940b8aa0841045f25191f3bc"
BONSAI = f"{GITHUB}/PrismML-Eng/Bonsai-demo/blob"

# Card, MiB, and where it is published. Those with no address are from llama.cpp's start-up lines.
PUBLISHED = [
    ("GTX 1650", 3712, f"{PXE_DEPLOY}/03-llamacpp/README.md"),
    ("RTX 3060 12GB", 11906, None),
    (
        "RTX 3090",
        24121,
        f"{BONSAI}/86bf9b06d62b0d2af1cc8cb160f5665cb1bbb97b/community-benchmarks/bonsai/cuda-rtx3090-linux.md",
    ),
    (
        "RTX 3090 Ti",
        24142,
        f"{BONSAI}/8af883a8bc1796b13b1935f6244b6509371dcccf/community-benchmarks/bonsai2/cuda-rtx3090ti-linux.md",
    ),
    (
        "RTX A2000 Laptop",
        3770,
        f"{BONSAI}/70ae3e442c3e2f8c928b8dbe18b618bbd3365f62/community-benchmarks/bonsai/cuda-rtxa2000-debian.md",
    ),
    ("RTX 4070", 11866, None),
    ("RTX 4090", 24091, f"{GITHUB}/Comfy-Org/ComfyUI/pull/7063"),  # 25,262,096,384 bytes
    ("RTX 5090", 32120, f"{GITHUB}/ultralytics/ultralytics/pull/19833"),
]


@pytest.mark.parametrize(("name", "mib", "url"), PUBLISHED, ids=[name for name, _, _ in PUBLISHED])
def test_a_total_is_not_above_a_published_one(name, mib, url):
    card = find_card(name)
    assert card.total_bytes <= mib * MIB, url
    assert not card.is_estimate


def test_the_gtx_1650_has_the_desktop_cards_multiprocessors():
    assert find_card("GTX 1650").multiprocessors == 14
