"""Subtype and stage inference in each patient group, and the saved subtype models."""
