"""Copying images into one directory per predicted label or cluster of unknown images."""
