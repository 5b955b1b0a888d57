"""The participant level: discovery, validation and measurement of scans, with one subpackage for each modality."""
