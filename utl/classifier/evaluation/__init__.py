"""Evaluation of a model on labelled test images."""
