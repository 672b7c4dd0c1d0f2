"""Readers of classifier inputs: directories, CSV manifests, images, arrays and features."""
