"""Simulated data that only the tests and benchmarks use. This package is not in the wheel.

The simulators that the demos and the manual use are in `bids_app.simulate`.
"""
