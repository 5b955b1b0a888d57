"""Subtype and Stage Inference (SuStaIn; Young 2018) on z-scores, for any table of biomarkers."""

MAX_SUBTYPES = 4  # the default; defined here so that `--help` can read it without importing the model
