"""Benchmarks: their classes, splits and readers, and the sampling of shots."""
