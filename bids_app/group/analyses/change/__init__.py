"""Longitudinal rates of change, and sample sizes for trials."""
