"""Kernels that move elements: copies, padding, gathers and resampling."""
