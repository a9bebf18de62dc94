"""Attention without a score matrix, over whole sequences or over a cache."""
