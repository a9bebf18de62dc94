"""Kernels for detection, sampling at computed positions and signal processing."""
