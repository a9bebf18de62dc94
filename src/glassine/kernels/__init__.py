"""Kernels, in the kernel language. They see tensors and sizes, never the graph."""
