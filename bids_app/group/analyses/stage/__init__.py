"""Event-based staging of each patient group, and the saved staging models."""
