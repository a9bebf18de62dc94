"""Matrix products: one driver, `gemm`, and the number formats that it runs in."""
