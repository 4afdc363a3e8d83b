"""The tensors that give a graph its structure. A batch counts nodes."""

import sys
import types
from typing import Any

import torch

from oomdoc.jobs.plan import BATCH, EDGES, NODES_PER_GRAPH, InputSpec, Plan, graph_count


def make_structure(spec: InputSpec, plan: Plan, nodes: int, device: torch.device) -> torch.Tensor:
    """Make edges or graph ids on the CPU, as a loader does, so that the card holds only the result."""
    shape, dtype = spec.shape(nodes, plan.size), getattr(torch, spec.dtype)
    if spec.fill == "membership":
        return (torch.arange(nodes, device="cpu") // NODES_PER_GRAPH).to(device, dtype)
    has_several_graphs = any(other.fill == "membership" for other in plan.inputs)
    count = InputSpec((EDGES,)).shape(nodes, None)[0] if spec.fill == "sparse" else shape[-1]
    edges = _edges(nodes, count, NODES_PER_GRAPH if has_several_graphs else nodes)
    if spec.fill == "sparse":
        values = torch.ones(count, dtype=dtype, device=device)
        return torch.sparse_coo_tensor(edges.to(device), values, shape, check_invariants=False)
    return {"edges": edges, "sources": edges[0], "targets": edges[1]}[spec.fill].to(device, dtype)


def _edges(nodes: int, count: int, graph_nodes: int) -> torch.Tensor:
    """Join each node to its nearest others in its own graph, with no loops or repeats, which layers would drop."""
    sources = torch.arange(nodes, device="cpu")
    graph_starts = sources // graph_nodes * graph_nodes
    neighbours = torch.arange(-(-count // nodes), device="cpu")
    offsets = (neighbours // 2 + 1) * (1 - neighbours % 2 * 2)  # 1, -1, 2, -2, ...
    targets = ((sources - graph_starts)[:, None] + offsets) % (nodes - graph_starts).clamp(max=graph_nodes)[:, None]
    targets += graph_starts[:, None]
    return torch.stack([sources[:, None].expand_as(targets).flatten()[:count], targets.flatten()[:count]])


def as_taken(batch: Any, plan: Plan) -> Any:
    """Pack a graph's batch into one object, for a model that reads its attributes. Other batches are unchanged."""
    if plan.packing != "graph":
        return batch
    rows = [len(batch[spec.name]) for spec in plan.inputs if spec.dimensions[:1] == (BATCH,)]
    counts = {"num_nodes": rows[0], "num_graphs": graph_count(rows[0]), "batch_size": rows[0]} if rows else {}
    if "torch_geometric" not in sys.modules:
        return types.SimpleNamespace(**batch, **counts)
    from torch_geometric.data import Data

    return Data(**batch, **counts)
