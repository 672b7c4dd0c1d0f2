"""UTL's optimized tower implementations, for the architectures that they support."""
