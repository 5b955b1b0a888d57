"""The diffusion modality: motion and distortion correction, and regional tensor and free-water measures."""
