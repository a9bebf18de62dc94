"""Architectures in PyTorch. A module has a function for each, named as in `benchmarks.seeded` with `_` for `-`."""
