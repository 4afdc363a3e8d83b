"""What oomdoc measures: a script, or a model in a plain loop."""
