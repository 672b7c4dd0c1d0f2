"""Isolation of tests that import a user's modules, which UTL imports once per process."""

import sys


def unload_user_modules(directory):
    """Remove the modules and `sys.path` entries under `directory`, as in a new process."""
    prefix = str(directory)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(prefix):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(prefix)]
