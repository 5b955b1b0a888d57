"""The group and predict levels."""
