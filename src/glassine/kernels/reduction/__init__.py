"""Kernels that combine elements: reductions, normalisations, searches and pooling."""
