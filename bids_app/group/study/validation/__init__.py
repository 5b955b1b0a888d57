"""Validation of a study's tables, and of new participants' tables against a saved model."""
