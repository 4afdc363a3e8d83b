"""Finding a job's steps, and whether its memory grows from one to the next."""
