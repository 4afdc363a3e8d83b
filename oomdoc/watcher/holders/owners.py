"""Who holds the memory of one moment, in the record's terms."""

from collections import Counter, defaultdict

from oomdoc.record.schema import Holder
from oomdoc.system.units import Shape
from oomdoc.trace.ledger import Block
from oomdoc.watcher.holders.inspection import Inspection, bytes_of
from oomdoc.watcher.holders.references import Link, dominant_holders

MAX_HOLDERS, MAX_SHAPES = 12, 3
_MIN_SHARE = 0.01
_KINDS = {"parameters": "weights", "gradients": "weights", "buffers": "weights", "optimizer": "optimizer"}


def holders_at(look: Inspection, moment: int) -> tuple[Holder, ...]:
    """Variables are those of now, so they are known only for the blocks that have lived since."""
    history = look.history
    categories = {block: history.category(block, moment) for block in history.ledger.live_at(moment)}
    held = {link: alive for link, blocks in look.by_link.items() if (alive := [x for x in blocks if x in categories])}
    unheld: dict[str, list[Block]] = defaultdict(list)
    for block, category in categories.items():
        if block in look.in_cycle:
            unheld["garbage"].append(block)
        elif block not in look.tensors and category != "workspace":
            is_old_graph = category == "kept" and look.graph_nodes and look.may_be_saved(block)
            kind = "old graph" if is_old_graph else "graph" if category == "activations" else _KINDS.get(category)
            unheld[kind or "tensors"].append(block)
    old_graph = unheld.pop("old graph", [])
    graph_bytes = look.shared_out(bytes_of(old_graph))
    if any(categories[block] == "gradients" for block in unheld.get("weights", ())):
        unheld["trained weights"] = unheld.pop("weights")
    found = [_holder(look, None, kind, blocks, bytes_of(blocks)) for kind, blocks in unheld.items()]
    sizes = graph_bytes + Counter({link: bytes_of(blocks) for link, blocks in held.items()})
    for holder, links in dominant_holders(sizes).items():
        own = [block for link in links for block in held.get(link, ())]
        kinds = Counter({"graph": sum(graph_bytes[link] for link in links)})
        for block in own:
            kinds["weights" if look.is_weight(block) else _KINDS.get(categories[block], "tensors")] += block.bytes
        kind = kinds.most_common(1)[0][0]
        named = holder.path()[0] if kind in ("weights", "optimizer") and holder.path()[0].is_module else holder
        if kind == "weights" and any(categories[block] == "gradients" for block in own):
            kind = "trained weights"
        found.append(_holder(look, named, kind, old_graph if kind == "graph" else own, kinds.total()))
    found = [each for each in _merged(found) if each.bytes >= _MIN_SHARE * history.ledger.allocated_at(moment)]
    return tuple(sorted(found, key=lambda each: -each.bytes)[:MAX_HOLDERS])


def _holder(look: Inspection, link: Link | None, kind: str, blocks: list[Block], size_bytes: int) -> Holder:
    shapes: Counter[Shape] = Counter()
    for block in blocks:
        tensor = look.tensors.get(block)
        shape = tuple(tensor.shape) if tensor is not None and not tensor.is_nested else None
        is_whole = tensor is not None and tensor.numel() * tensor.element_size() == block.requested_bytes
        if shape := (shape if is_whole else look.history.identity(block).shape or shape):
            shapes[shape] += block.bytes
    file, line = look.place_of_weights(blocks)
    function = link.path()[0].library_function if link else None
    is_collection = kind == "graph" or (kind == "tensors" and len(blocks) > 1)
    return Holder(
        variable=f"{link} in {function}()" if function else str(link) if link else None,
        bytes=size_bytes,
        kind=kind,
        tensors=len(blocks),
        shapes=tuple(shape for shape, size in shapes.most_common(MAX_SHAPES) if size >= 0.1 * size_bytes),
        file=file,
        line=line,
        stored_by=look.storing_line(link, blocks) if link and is_collection else None,
    )


def _merged(holders: list[Holder]) -> list[Holder]:
    """A model's largest layer and the rest of it are one holder."""
    merged: dict[tuple[str | None, str], Holder] = {}
    for each in sorted(holders, key=lambda each: -each.bytes):
        if (first := merged.setdefault((each.variable, each.kind), each)) is not each:
            totals = {"bytes": first.bytes + each.bytes, "tensors": first.tensors + each.tensors}
            merged[each.variable, each.kind] = Holder(**{**vars(first), **totals})
    return list(merged.values())
