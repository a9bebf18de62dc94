"""Elementwise formulas, alone or as the epilogue of another kernel."""
