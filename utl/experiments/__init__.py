"""Runs and episodes on benchmarks, their stored results, and result tables."""
