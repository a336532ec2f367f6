"""Benchmarks: load on any server over HTTP, and the engine against a floor that is measured in the same run."""
