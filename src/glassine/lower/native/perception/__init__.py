"""Candidates for the operators of detection, sampling and signal processing."""

from glassine.lower.candidate import Candidate
from glassine.lower.native.perception import detection, images, signal

CANDIDATES: tuple[Candidate, ...] = (*detection.CANDIDATES, *images.CANDIDATES, *signal.CANDIDATES)
