"""Configuration, the training loop, and the `RunConfig` that builds and fits a method."""
