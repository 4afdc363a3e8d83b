"""Who holds the memory of one moment, in the record's terms."""

from collections import Counter, defaultdict
from dataclasses import replace

from oomdoc.record.schema import Holder
from oomdoc.system.units import Shape
from oomdoc.trace.ledger import Block
from oomdoc.trace.lives import bytes_of
from oomdoc.watcher.holders.inspection import Inspection
from oomdoc.watcher.holders.references import Link, dominant_holders

# These are judgements that keep a report's table of holders short.
MAX_HOLDERS = 12
MAX_SHAPES = 3  # of each holder
MIN_HOLDER_SHARE = 0.01  # of the allocated memory, for a holder to be listed
_MIN_SHAPE_SHARE = 0.1  # of a holder's bytes, for a shape to be listed
_KINDS = {"parameters": "weights", "gradients": "weights", "buffers": "weights", "optimizer": "optimizer"}


def holders_at(look: Inspection, moment: int) -> tuple[Holder, ...]:
    """List the holders of a moment's memory, largest first.

    The variables are those of now, so they are known only for the blocks that have lived since.
    """
    history = look.history
    categories = {block: history.category(block, moment) for block in history.ledger.live_at(moment)}
    held: dict[Link, list[Block]] = {}
    for link, blocks in look.by_link.items():
        if alive := [block for block in blocks if block in categories]:
            held[link] = alive
    unheld = _unheld_by_kind(look, categories)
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
        variable = holder.path()[0]
        named = variable if kind in ("weights", "optimizer") and variable.is_module else holder
        if kind == "weights" and any(categories[block] == "gradients" for block in own):
            kind = "trained weights"
        found.append(_holder(look, named, kind, old_graph if kind == "graph" else own, kinds.total()))
    least_bytes = MIN_HOLDER_SHARE * history.ledger.allocated_at(moment)
    notable = [holder for holder in _merged(found) if holder.bytes >= least_bytes]
    return tuple(sorted(notable, key=lambda holder: -holder.bytes)[:MAX_HOLDERS])


def _unheld_by_kind(look: Inspection, categories: dict[Block, str]) -> dict[str, list[Block]]:
    """Group the blocks that no variable holds by the kind of holder that they are shown as."""
    unheld: dict[str, list[Block]] = defaultdict(list)
    still_alive = set(look.blocks)  # no graph of now holds a block that has been freed since
    for block, category in categories.items():
        if block in look.in_cycle:
            kind = "garbage"
        elif block in look.tensors or category == "workspace":
            continue
        elif category == "kept" and block in still_alive and look.graph_nodes and look.may_be_saved(block):
            kind = "old graph"
        elif category == "activations":
            kind = "graph"
        else:
            kind = _KINDS.get(category, "tensors")
        unheld[kind].append(block)
    return unheld


def _holder(look: Inspection, link: Link | None, kind: str, blocks: list[Block], size_bytes: int) -> Holder:
    shapes: Counter[Shape] = Counter()
    for block in blocks:
        tensor = look.tensors.get(block)
        shape = tuple(tensor.shape) if tensor is not None and not tensor.is_nested else None
        is_whole = tensor is not None and tensor.numel() * tensor.element_size() == block.requested_bytes
        if not is_whole:  # a view, or a block with no tensor at hand
            shape = look.history.identity(block).shape or shape
        if shape:
            shapes[shape] += block.bytes
    file, line = look.place_of_weights(blocks)
    variable = None
    if link:
        function = link.path()[0].library_function
        variable = f"{link} in {function}()" if function else str(link)
    is_collection = kind == "graph" or (kind == "tensors" and len(blocks) > 1)
    stored_by = None
    if link and is_collection:
        stored_by = look.storing_line(link, blocks) or look.assigning_line(link, blocks)
    return Holder(
        variable=variable,
        bytes=size_bytes,
        kind=kind,
        tensors=len(blocks),
        shapes=tuple(shape for shape, size in shapes.most_common(MAX_SHAPES) if size >= _MIN_SHAPE_SHARE * size_bytes),
        file=file,
        line=line,
        stored_by=stored_by,
    )


def _merged(holders: list[Holder]) -> list[Holder]:
    """Add up the holders of the same variable and kind, such as a model's largest layer and the rest of it."""
    merged: dict[tuple[str | None, str], Holder] = {}
    for holder in sorted(holders, key=lambda holder: -holder.bytes):
        first = merged.setdefault((holder.variable, holder.kind), holder)
        if first is not holder:
            merged[holder.variable, holder.kind] = replace(
                first, bytes=first.bytes + holder.bytes, tensors=first.tensors + holder.tensors
            )
    return list(merged.values())
