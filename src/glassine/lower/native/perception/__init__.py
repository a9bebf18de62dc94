"""Candidates for the operators of detection, sampling and signal processing."""

from glassine.lower.candidate import Candidate

CANDIDATES: tuple[Candidate, ...] = ()
