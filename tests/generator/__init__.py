"""Seeded random models that look for trouble. `python -m generator --help` says how to run them at length."""
