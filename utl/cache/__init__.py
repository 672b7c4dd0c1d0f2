"""Persistent caches of image features, word features and file hashes."""
