"""Memory that the caching allocator does not see, and several cards in one process."""

import ctypes
import os

import psutil
import pytest
import torch
from virtual_process import on_card

from oomdoc.engines.virtual import runtime
from oomdoc.system.units import GIB, MIB


@on_card("T4")
def test_managed_memory_takes_no_room_on_the_card():
    cuda, pointer = ctypes.CDLL(None), ctypes.c_void_p()
    free_bytes = torch.cuda.mem_get_info()[0]
    assert cuda.cudaMallocManaged(ctypes.byref(pointer), ctypes.c_size_t(40 * GIB), 1) == 0
    assert cuda.cudaMemPrefetchAsync(pointer, ctypes.c_size_t(40 * GIB), 0, None) == 0
    assert pointer.value and torch.cuda.mem_get_info()[0] == free_bytes
    assert cuda.cudaFree(pointer) == 0
    assert torch.cuda.mem_get_info()[0] == free_bytes


@on_card()
def test_a_call_that_only_other_libraries_make_is_named():
    assert ctypes.CDLL(None).cudaMallocPitch(None, None, 1, 1) == 801
    assert runtime.unsupported_call() == "cudaMallocPitch"


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@on_card()
def test_packed_weights_take_no_host_memory(dtype):
    def data_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared  # without torch's code, which some kernels page in by the tens of MiB

    on_host = torch.empty(2048, 4096, dtype=getattr(torch, dtype))
    before_bytes = data_bytes()
    weights = [on_host.cuda() for _ in range(8)]
    _unpacked = [(each.flatten() >> 4) & 15 for each in weights]
    assert data_bytes() - before_bytes < 8 * MIB


@on_card()
def test_a_batch_of_byte_masks_keeps_its_values():
    masks = torch.zeros(4, 512, 512, dtype=torch.uint8)
    masks[:, :3, :5] = 1
    assert len(masks.cuda().nonzero()) == 60


@pytest.mark.parametrize("expandable", [False, True])
@on_card("T4")
def test_each_card_has_books_of_its_own(expandable):
    os.environ["OOMDOC_CARD_COUNT"] = "2"
    runtime.cuda.configure_allocator(f"expandable_segments:{expandable}")
    first, second = (torch.empty(10 * GIB, dtype=torch.uint8, device=index) for index in range(2))
    with pytest.raises(torch.OutOfMemoryError, match="GPU 1"):
        first.to(1)
    del second
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(1)[0] - torch.cuda.mem_get_info(0)[0] == 10 * GIB
    assert torch.arange(5, device=0).to(1).nonzero().device.index == 1
    assert torch.arange(5, device=0).to(1).tolist() == [0, 1, 2, 3, 4]
