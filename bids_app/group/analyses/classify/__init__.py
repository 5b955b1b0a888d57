"""Cross-validated classification of diagnostic groups, and the saved classifiers."""
