"""Races glassine against its peers on real models. Run `python -m benchmarks --help`."""

import os

# Set here so that it holds in every process that the benchmarks start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
