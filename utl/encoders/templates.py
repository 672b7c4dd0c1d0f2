"""The default prompt context and template."""

DEFAULT_CONTEXT = "a photo of a"
DEFAULT_TEMPLATE = DEFAULT_CONTEXT + " {}."
