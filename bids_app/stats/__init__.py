"""Statistics that several analyses share: covariate adjustment, norms, mixed models, metrics and folds."""
