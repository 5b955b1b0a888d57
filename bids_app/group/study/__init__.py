"""Loading a study: its visits, groups, covariates and QC results, and the features that analyses request."""
