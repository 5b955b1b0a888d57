"""Compiled kernels, threads, worker processes and resource limits."""
