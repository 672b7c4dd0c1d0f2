"""Word lists, and the filter that excludes class names from them."""
