"""Put the same questions about sizes to cuDNN and to the virtual device: `python -m benchmarks.cudnn_sizes`.

Needs no GPU, but a torch wheel with cuDNN 9.8 or later. Convolutions use cuDNN's heuristics for a described card.
The RNN queries compute their sizes before they look for a device, so their error status is ignored.
"""

import ctypes
import itertools
import json
import math
import os
import statistics
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

from oomdoc.engines.virtual import build
from oomdoc.record.cards import Card, find_card

FLOAT, HALF = 0, 2  # cudnnDataType_t
DATA_TYPE, INT64, REAL, MODE, HEURISTIC_MODE, DESCRIPTOR, CHARACTER = 1, 3, 4, 7, 8, 15, 24  # attribute types
DIRECTIONS = {"forward": (10, 700), "data": (12, 706), "filter": (11, 712)}  # descriptor type, first attribute
CONVOLUTIONS = [  # input channels, output channels, side, kernel, stride
    (3, 64, 224, 3, 1), (3, 64, 224, 7, 2), (64, 64, 224, 3, 1), (128, 128, 112, 3, 1), (128, 128, 56, 3, 2),
    (512, 512, 28, 3, 1), (512, 512, 14, 3, 1), (256, 512, 56, 1, 2), (256, 64, 56, 1, 1), (64, 256, 56, 1, 1),
]  # fmt: skip
BATCH = 64


def rnn_sizes(library, cell, layers, is_bidirectional, dtype, inputs, hidden, projection, dropout, is_training):
    steps, handle = 200, ctypes.create_string_buffer(1 << 16)
    network, data, dropping = c_void_p(), c_void_p(), c_void_p()
    library.cudnnCreateRNNDescriptor(byref(network))
    library.cudnnCreateRNNDataDescriptor(byref(data))
    library.cudnnCreateDropoutDescriptor(byref(dropping))
    library.cudnnSetDropoutDescriptor(dropping, handle, c_float(dropout), None, c_size_t(0), c_size_t(0))
    library.cudnnSetRNNDescriptor_v8(
        network, 0, cell, 2, is_bidirectional, 0, dtype, FLOAT, int(dtype == HALF), inputs, hidden,
        projection or hidden, layers, dropping, 1,
    )  # fmt: skip
    library.cudnnSetRNNDataDescriptor(data, dtype, 0, steps, BATCH, inputs, (c_int * BATCH)(*[steps] * BATCH), None)
    weights, workspace, reserve = c_size_t(), c_size_t(), c_size_t()
    library.cudnnGetRNNWeightSpaceSize(handle, network, byref(weights))
    library.cudnnGetRNNTempSpaceSizes(handle, network, is_training, data, byref(workspace), byref(reserve))
    return {"weights": weights.value, "workspace": workspace.value, "reserve": reserve.value}


def compare_rnns(cudnn, device):
    errors = {"weights": [], "workspace": [], "reserve": []}
    shapes = [(80, 512, 0), (512, 512, 0), (2048, 320, 0), (80, 512, 128)]
    choices = itertools.product((1, 2, 3), (1, 2, 4), (0, 1), (FLOAT, HALF), shapes, (0, 0.3), (0, 1))
    for cell, layers, is_bidirectional, dtype, shape, dropout, is_training in choices:
        if cell == 2 or not shape[2]:  # only an LSTM has a projection
            case = (cell, layers, is_bidirectional, dtype, *shape, dropout, is_training)
            real, simulated = rnn_sizes(cudnn, *case), rnn_sizes(device, *case)
            for name in filter(real.get, errors):
                errors[name].append(simulated[name] / real[name] - 1)
    for name, each in errors.items():
        mean = statistics.mean(map(abs, each))
        print(f"RNN {name:10}{len(each):4} cases  mean error {mean:.2%}  worst {max(each, key=abs):+.1%}")


def describe(library, kind, *attributes):
    descriptor = c_void_p()
    library.cudnnBackendCreateDescriptor(kind, byref(descriptor))
    for name, value_type, *values in attributes:
        element = {INT64: c_int64, DESCRIPTOR: c_void_p, REAL: c_float, CHARACTER: ctypes.c_char}.get(value_type, c_int)
        array = (element * len(values))(*values)
        library.cudnnBackendSetAttribute(descriptor, name, value_type, c_int64(len(values)), array)
    if attributes and (status := library.cudnnBackendFinalize(descriptor)):
        raise SystemExit(f"cuDNN refused a descriptor of type {kind}, with status {status}.")
    return descriptor


def describe_card(library, card: Card):
    shared_kib = {75: 64, 80: 163, 90: 227}.get(card.compute_capability, 99)
    properties = {
        "deviceVer": card.compute_capability * 10, "multiProcessorCount": card.multiprocessors, "warpSize": 32,
        "maxSharedMemoryPerBlock": 48 << 10, "maxSharedMemoryPerBlockOptin": shared_kib << 10, "maxCtasPerSM": 32,
        "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048, "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
        "regsPerBlock": 65536, "totalGlobalMem": card.total_bytes, "smClockRateKHz": 1410000, "smCountOrigin": 0,
        "memClockRateKHz": 1215000, "l2CacheSize": 40 << 20, "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0,
        "supportCoopLaunch": 1, "driverVer": 13000, "deviceName": card.name,
    }  # fmt: skip
    return describe(library, 38, (2702, CHARACTER, *json.dumps(properties).encode()))


def workspace_bytes(library, card, dtype, direction, inputs, outputs, side, kernel, stride):
    """What the first engine that the heuristics name asks for. The numbers are those of cudnn_graph.h."""

    def tensor(uid, *sides):
        strides = [math.prod(sides[axis + 1 :]) for axis in range(4)]
        layout = (902, INT64, *sides), (903, INT64, *strides), (900, INT64, 32)
        return describe(library, 17, (901, DATA_TYPE, dtype), (906, INT64, uid), *layout)

    padding = kernel // 2
    output_side = (side + 2 * padding - kernel) // stride + 1
    geometry = (
        (102, INT64, 1, 1),
        (103, INT64, stride, stride),
        *((each, INT64, padding, padding) for each in (104, 105)),
    )
    parts = [
        describe(library, 1, (100, DATA_TYPE, FLOAT), (101, MODE, 1), (106, INT64, 2), *geometry),
        tensor(1, outputs, inputs, kernel, kernel),
        tensor(2, BATCH, inputs, side, side),
        tensor(3, BATCH, outputs, output_side, output_side),
    ]
    kind, first = DIRECTIONS[direction]
    operands = [(first + 2 + index, DESCRIPTOR, part) for index, part in enumerate(parts)]
    operation = describe(library, kind, (first, REAL, 1), (first + 1, REAL, 0), *operands)
    graph = describe(library, 15, (801, DESCRIPTOR, operation))
    target = (204, DESCRIPTOR, describe_card(library, card))
    heuristics = describe(library, 4, (201, DESCRIPTOR, graph), (200, HEURISTIC_MODE, 0), target)
    engine, count, size = describe(library, 3), c_int64(), c_int64()
    library.cudnnBackendGetAttribute(heuristics, 202, DESCRIPTOR, c_int64(1), byref(count), byref(engine))
    library.cudnnBackendGetAttribute(engine, 303, INT64, c_int64(1), byref(count), byref(size))
    return size.value


def compare_convolutions(cudnn, device):
    for card, dtype in itertools.product(map(find_card, ("T4", "A100 40GB", "RTX 3090", "H100")), (FLOAT, HALF)):
        os.environ["OOMDOC_CARD_CAPABILITY"] = str(card.compute_capability)
        cases = [(card, dtype, direction, *each) for direction in DIRECTIONS for each in CONVOLUTIONS]
        pairs = [(workspace_bytes(cudnn, *case), workspace_bytes(device, *case)) for case in cases]
        close = sum(abs(simulated - real) <= 0.1 * real + (32 << 20) for real, simulated in pairs)
        print(f"{card.name:10} {'fp16' if dtype else 'fp32'}  {close} of {len(pairs)} workspaces within 10% + 32 MiB")


def main():
    cudnn = ctypes.CDLL(str(build.torch_folder().parent / "nvidia/cudnn/lib/libcudnn.so.9"))
    device = ctypes.CDLL(str(build.library_folder() / "libcuda.so.1"))
    print("cuDNN", cudnn.cudnnGetVersion())
    compare_rnns(cudnn, device)
    compare_convolutions(cudnn, device)


if __name__ == "__main__":
    main()
