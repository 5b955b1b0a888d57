"""The T1w modality: tissue segmentation, regional volumes, cortical thickness and planimetry."""
