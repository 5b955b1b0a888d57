"""Simulated studies with a known ground truth, for the demos and the manual."""
