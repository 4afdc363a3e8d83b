"""Keeping the user's files, servers and processes safe from a run whose results mean nothing."""
