"""Follows a job to its last line, and leaves out the rounds of its loops that only repeat."""
