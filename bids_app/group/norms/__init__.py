"""Normative models of the controls, and each visit's z-scores, centiles and reference ranges."""
