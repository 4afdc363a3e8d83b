"""The record that every command makes, the options that it was asked with, and the catalogue of cards."""
