"""From the command that the user types to the Python process that is the job."""
