"""Giving each block of memory its category, module and line."""
