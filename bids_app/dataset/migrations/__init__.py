"""Readers for the formats of earlier releases. They convert in memory, and never rewrite a file.

Format 1 is that of parkscan 0.1.0, and format 2 that of 0.2.0. The code here works on stored keys, not on the
dataclasses, so it is unaffected when a field is renamed.
"""
