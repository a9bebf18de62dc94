"""Edit graphs: the node-pass driver, pattern rules, and the edits that both are made of."""

# ruff: noqa: F401 (names that are not in __all__ are for the other layers)
from glassine.rewrite.commit import prune, substitute
from glassine.rewrite.driver import Pass, Visit, drive
from glassine.rewrite.edit import is_needed, isolate, remove, replace
from glassine.rewrite.matching import match, same_attribute
from glassine.rewrite.report import ConvergenceError, NearMiss, Report, Rewrite
from glassine.rewrite.rules import Rule, RuleSet, rule

__all__ = [
    "ConvergenceError", "NearMiss", "Pass", "Report", "Rewrite", "Rule", "RuleSet", "Visit", "drive", "isolate",
    "match", "remove", "replace", "rule", "substitute",
]  # fmt: skip
