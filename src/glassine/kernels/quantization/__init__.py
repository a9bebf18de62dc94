"""Kernels that turn floats into bytes, and bytes into floats."""
