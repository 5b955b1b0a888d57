"""What the stage and subtype analyses share: options, cohorts, planning, and their saved biomarkers."""
