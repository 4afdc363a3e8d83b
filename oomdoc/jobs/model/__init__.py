"""A model as a job: loading it, working out its inputs, and the plain loop that trains it."""
