"""Rewrites that make convolutions cheaper on a CPU."""

from glassine.rewrite import RuleSet

CONVOLUTIONS = RuleSet()
