"""The tensors that give a graph its structure. A batch counts nodes."""

import sys
import types
from typing import Any

import torch

from oomdoc.jobs.plan import BATCH, EDGES, NODES_PER_GRAPH, InputSpec, Plan, graph_count


def make_structure(spec: InputSpec, plan: Plan, nodes: int, device: torch.device) -> torch.Tensor:
    """Made on the CPU, as a loader's are, so that the card holds only the result."""
    shape, dtype = spec.shape(nodes, plan.size), getattr(torch, spec.dtype)
    if spec.fill == "membership":
        return (torch.arange(nodes, device="cpu") // NODES_PER_GRAPH).to(device, dtype)
    is_several = any(each.fill == "membership" for each in plan.inputs)
    count = InputSpec((EDGES,)).shape(nodes, None)[0] if spec.fill == "sparse" else shape[-1]
    edges = _edges(nodes, count, NODES_PER_GRAPH if is_several else nodes)
    if spec.fill == "sparse":
        values = torch.ones(count, dtype=dtype, device=device)
        return torch.sparse_coo_tensor(edges.to(device), values, shape, check_invariants=False)
    return {"edges": edges, "sources": edges[0], "targets": edges[1]}[spec.fill].to(device, dtype)


def _edges(nodes: int, count: int, graph_nodes: int) -> torch.Tensor:
    """Each node is joined to its nearest others in its own graph: no loops and no repeats, which layers would drop."""
    sources = torch.arange(nodes, device="cpu")
    firsts = sources // graph_nodes * graph_nodes
    turns = torch.arange(-(-count // nodes), device="cpu")
    offsets = (turns // 2 + 1) * (1 - turns % 2 * 2)  # 1, -1, 2, -2, ...
    targets = ((sources - firsts)[:, None] + offsets) % (nodes - firsts).clamp(max=graph_nodes)[:, None]
    targets += firsts[:, None]
    return torch.stack([sources[:, None].expand_as(targets).flatten()[:count], targets.flatten()[:count]])


def as_taken(batch: Any, plan: Plan) -> Any:
    """For a model that takes one object and reads its attributes."""
    if plan.packing != "graph":
        return batch
    rows = [len(batch[each.name]) for each in plan.inputs if each.dimensions[:1] == (BATCH,)]
    counts = {"num_nodes": rows[0], "num_graphs": graph_count(rows[0]), "batch_size": rows[0]} if rows else {}
    if "torch_geometric" not in sys.modules:
        return types.SimpleNamespace(**batch, **counts)
    from torch_geometric.data import Data

    return Data(**batch, **counts)
