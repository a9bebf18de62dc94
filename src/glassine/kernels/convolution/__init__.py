"""Convolutions. Most run on the driver of `matmul`, with windows as its rows."""
