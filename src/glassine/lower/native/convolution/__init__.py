"""Candidates for convolutions, in any number format. Images are kept channels-last."""
