"""Utilities for every package: errors, files and their formats, escaping and process ranks."""
