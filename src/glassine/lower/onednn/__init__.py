"""The candidates that run oneDNN's primitives."""
