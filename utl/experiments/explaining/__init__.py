"""`utl explain`: loading a finished run, and interpreting its learned prompts."""
