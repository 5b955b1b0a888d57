"""Speed and accuracy on real scans and tables. docs/validation.md lists the commands and their results.

Each benchmark module has a `CHECKS` dict from names on the command line to functions. A check takes the data
directory and a scratch directory, and prints its results.
"""
