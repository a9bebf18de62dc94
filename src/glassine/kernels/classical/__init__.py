"""Kernels of classical machine learning: trees, scores, support vectors and lookups."""
