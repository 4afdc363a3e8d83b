"""`explain`: from a log or a snapshot to a record. None imports torch."""
