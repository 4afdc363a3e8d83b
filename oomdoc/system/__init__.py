"""Files, processes, signals, call stacks and units: what any program needs. None imports torch."""
