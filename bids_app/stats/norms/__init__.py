"""A normative model: the distribution of each regional measure in a study's controls, given the covariates."""
