"""Feature ranking, SVMs and nested cross-validation for any table. Every step is fitted on training rows only."""
