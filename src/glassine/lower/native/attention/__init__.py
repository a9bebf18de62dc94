"""Candidates for attention."""
