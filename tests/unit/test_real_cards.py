"""The catalogue, and the arithmetic on a real card's readings."""

import pytest

from oomdoc.engines import choose
from oomdoc.engines.cuda import nvml, sharing, troubles
from oomdoc.engines.virtual import build
from oomdoc.record.cards import card_like, catalogue, find_card, suggested_cards
from oomdoc.record.options import Options
from oomdoc.record.schema import Process
from oomdoc.system.units import GIB, MIB

AS_NVIDIA_SMI_PRINTS = {
    "NVIDIA GeForce GTX 1060 3GB": "GTX 1060 3GB",
    "GTX 1060": "GTX 1060 6GB",
    "NVIDIA TITAN X (Pascal)": "TITAN X Pascal",
    "NVIDIA TITAN RTX": "TITAN RTX",
    "NVIDIA GeForce RTX 2070 with Max-Q Design": "RTX 2070",
    "NVIDIA GeForce RTX 2080 Super with Max-Q Design": "RTX 2080 SUPER",
    "NVIDIA GeForce RTX 3060": "RTX 3060 12GB",
    "NVIDIA GeForce RTX 3060 Laptop GPU": "RTX 3060 Laptop",
    "NVIDIA GeForce RTX 3050 6GB Laptop GPU": "RTX 3050 Laptop 6GB",
    "NVIDIA GeForce RTX 4060 Ti": "RTX 4060 Ti 8GB",
    "4060ti 16gb": "RTX 4060 Ti 16GB",
    "Quadro RTX 5000": "Quadro RTX 5000",
    "NVIDIA RTX A5000": "RTX A5000",
    "NVIDIA RTX 5000 Ada Generation Laptop GPU": "RTX 5000 Ada Laptop",
    "NVIDIA RTX 4000 SFF Ada Generation": "RTX 4000 Ada",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTX PRO 6000",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTX PRO 6000",
    "Tesla V100S-PCIE-32GB": "V100S 32GB",
    "NVIDIA A100 80GB PCIe": "A100 80GB",
    "NVIDIA GH200 480GB": "GH200 96GB",
}


@pytest.mark.parametrize("printed", AS_NVIDIA_SMI_PRINTS)
def test_a_card_is_found_by_the_drivers_name_for_it(printed):
    assert find_card(printed).name == AS_NVIDIA_SMI_PRINTS[printed]


def test_totals_are_cudas_and_so_below_the_size_on_the_box():
    assert find_card("RTX PRO 6000").total_bytes == 97247 * MIB
    assert all(card.total_bytes % GIB for card in catalogue())
    assert not any(card.is_estimate for card in suggested_cards())


def test_an_estimate_is_said_to_be_one():
    def notes(**options):
        return " ".join(choose.choose(Options(engine="portable", **options)).notes)

    assert "size is an estimate" in notes(gpu="4070 super")
    assert "size is an estimate" not in notes(gpu="4090") + notes(gpu="4070 super", memory_bytes=12 * GIB)


def test_a_twin_keeps_the_drivers_figures_and_borrows_the_rest():
    large = card_like("NVIDIA GeForce RTX 4060 Ti", 89, 16000 * MIB)
    assert (large.name, large.multiprocessors, large.total_bytes) == ("RTX 4060 Ti 16GB", 34, 16000 * MIB)
    stranger = card_like("NVIDIA Novelty", 90, 143156 * MIB)
    assert (stranger.name, stranger.multiprocessors) == ("Novelty", 132)


@pytest.mark.parametrize(
    ("used_mib", "withheld_mib", "others", "job_pids", "is_shared"),
    [
        (0, 1000, {}, (), False),  # an idle card on WSL2
        (157, 0, {1: 157}, (1,), False),  # a remote desktop's daemon
        (1300, 900, {1: None, 2: None}, (), False),  # a Windows desktop
        (1300, 900, {1: None, 2: None}, (2,), True),  # and a job beside it
        (600, 0, {1: 600}, (1,), True),
        (1300, 0, {}, (), True),  # a container that is shown no processes
        (5000, 0, {1: 5000}, (), True),  # a game
    ],
)
def test_who_makes_a_card_shared(used_mib, withheld_mib, others, job_pids, is_shared):
    books = sharing.CardReading(
        total_bytes=8192 * MIB,
        free_bytes=(8192 - 100 - used_mib - withheld_mib) * MIB,
        own_bytes=100 * MIB,
        used_bytes=(100 + used_mib) * MIB,
        others=[Process(pid, mib and mib * MIB) for pid, mib in others.items()],
        job_pids=frozenset(job_pids),
    )
    assert (books.others_bytes, books.withheld_bytes) == (used_mib * MIB, withheld_mib * MIB)
    assert books.is_shared is is_shared


def test_unified_memory_counts_the_page_cache_and_leaves_the_system_room():
    assert sharing.unified_room_bytes(120 * GIB, cuda_free_bytes=3 * GIB, host_available_bytes=100 * GIB) == 94 * GIB
    assert sharing.unified_room_bytes(8 * GIB, cuda_free_bytes=GIB, host_available_bytes=GIB) == GIB // 2


def test_an_unfamiliar_refusal_is_quoted():
    assert "“CUDA unknown error”" in troubles.explained("CUDA unknown error. It may be\nmore", "13.0", [75])


@pytest.fixture
def torch_build(tmp_path, monkeypatch):
    """An installation of torch, as far as oomdoc's own process reads it."""

    def install(hip):
        (tmp_path / "version.py").write_text(f"cuda: Optional[str] = None\nhip: Optional[str] = {hip!r}\n")

    monkeypatch.setattr(build, "torch_folder", lambda: tmp_path)
    monkeypatch.setattr(build, "library_folder", build.library_folder.__wrapped__)
    return install


def test_rocm_users_are_not_told_to_reinstall(torch_build):
    torch_build(hip="6.4.1")
    choice = choose.choose(Options())
    assert choice.engine.name == "portable"
    assert "ROCm" in choice.notes[0] and "install" not in choice.notes[0].lower()


def test_a_cpu_build_beside_a_card_is_named_and_that_card_is_estimated(torch_build, monkeypatch):
    torch_build(hip=None)
    monkeypatch.setattr(nvml, "card_at", lambda index: find_card("RTX 3070"))
    choice = choose.choose(Options())
    assert (choice.engine.name, choice.card.name, choice.assumed) == ("portable", "RTX 3070", False)
    assert "built for the CPU only" in choice.notes[0]
