"""Frozen image and text encoders: name resolution, weight loading and the forward passes."""
