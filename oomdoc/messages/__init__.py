"""Reading out-of-memory errors, for `explain` and for trials alike. None imports torch."""
