"""A CUDA device that accounts for memory and computes nothing."""
