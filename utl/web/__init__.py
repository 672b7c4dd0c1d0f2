"""The HTTP servers of `utl review` and `utl serve`."""
