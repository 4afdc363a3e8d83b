"""`oomdoc check`: measure a baseline's workload again, and compare."""
