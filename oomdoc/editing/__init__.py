"""Changing the text of a user's files: finding a line's code, rewriting it, and showing the difference."""
