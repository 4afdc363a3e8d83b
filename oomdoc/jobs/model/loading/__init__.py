"""From a target, as the user wrote it, to a model."""
