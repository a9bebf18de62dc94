"""Candidates and rules for the operators of classical machine learning: trees, linear models and encoders."""

from glassine.lower.candidate import Candidate
from glassine.rewrite import RuleSet

CANDIDATES: tuple[Candidate, ...] = ()
RULES = RuleSet()
