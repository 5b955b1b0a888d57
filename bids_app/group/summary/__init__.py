"""The tables, figures, QC review and methods text that describe a study, whichever analyses run."""
