"""Benchmarks, and the baselines that they run beside. docs/benchmarks.md has the method and the figures."""
