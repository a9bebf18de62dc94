"""Plans, and what runs them. It knows no passes and no kernels."""
