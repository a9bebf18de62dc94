"""Candidates for operators that move elements, or only view them anew."""
