"""Compatibility with released versions of parkscan, on simulated data only.

`format_1.tar.xz` and `format_2.tar.xz` hold outputs and models of 0.1.0 (bd3aa3f) and 0.2.0 (cde5498). They are never
recorded again. `expected/` holds the pinned tables, computed from `inputs.tar.xz`; see `record_pins`.
"""
