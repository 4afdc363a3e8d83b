"""`run` and `watch`: one run of a job, whole and in the user's sight."""
