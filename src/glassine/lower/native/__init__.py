"""The candidates that run our own kernels, by family. `lower.choice` lists them."""
