"""The command line. Each command imports lazily, so that --help does not import PyTorch."""
