"""What a `DataLoader`'s iterator does not say in public."""

from typing import Any


def loads_on_demand(iterator: Any) -> bool:
    """Whether it is torch's own iterator without workers. Any other may have loaded some batches ahead."""
    return hasattr(iterator, "_dataset_fetcher") and not hasattr(iterator, "_workers")
