"""Follows the loops and branches of the user's own files, and names the parts that a run did not reach."""
