"""Regional comparison of groups, and correlation with clinical scores."""
