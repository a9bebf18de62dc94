"""Candidates and rules for the operators of classical machine learning: trees, linear models and encoders."""

from glassine.lower.native.classical.features import FEATURES
from glassine.lower.native.classical.models import MODELS
from glassine.lower.native.classical.operators import CANDIDATES

RULES = MODELS + FEATURES

__all__ = ["CANDIDATES", "RULES"]
