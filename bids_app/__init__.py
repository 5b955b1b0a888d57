"""parkscan: from raw T1w and diffusion MRI to a cross-validated diagnosis."""

__version__ = "0.3.0.dev0"
