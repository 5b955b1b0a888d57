"""The event-based model of disease progression, for any table of biomarkers."""
