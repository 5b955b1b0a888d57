"""Functions and constants that several test modules use."""
