"""The engine for a real card, and what NVML and CUDA report of that card."""
