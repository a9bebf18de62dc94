"""Candidates for operators that combine or search elements."""
