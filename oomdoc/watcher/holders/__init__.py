"""Finding the variables that keep memory alive."""
