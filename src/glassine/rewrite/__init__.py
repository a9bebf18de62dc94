"""Edit graphs: the node-pass driver, pattern rules, and the edits that both are made of."""

from glassine.rewrite.driver import Pass, Visit, drive
from glassine.rewrite.edit import isolate, remove, replace
from glassine.rewrite.matching import match
from glassine.rewrite.report import ConvergenceError, NearMiss, Report, Rewrite
from glassine.rewrite.rules import Rule, RuleSet, rule

__all__ = [
    "ConvergenceError", "NearMiss", "Pass", "Report", "Rewrite", "Rule", "RuleSet", "Visit", "drive", "isolate",
    "match", "remove", "replace", "rule",
]  # fmt: skip
