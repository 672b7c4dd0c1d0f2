"""Image discovery, decoding, duplicate detection, and the transforms for encoder input."""
