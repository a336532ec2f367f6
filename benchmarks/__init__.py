"""Benchmarks for those who work on Lockstep. They run from a checkout, and are not installed."""
