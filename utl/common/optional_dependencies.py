"""The optional dependencies, which pyproject.toml groups into extras."""

import platform
from importlib.util import find_spec

from utl.common.errors import UTLError

# The modules that UTL imports from each extra.
EXTRA_MODULES = {
    "dassl": ("yacs",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "transformers": ("transformers",),
    "web": ("fastapi", "python_multipart", "uvicorn"),
    "wordnet": ("nltk",),
}


def require_extra(extra: str, feature: str) -> None:
    """Raise with the install command if `extra`, which `feature` needs, is not installed."""
    missing_modules = [module for module in EXTRA_MODULES[extra] if find_spec(module) is None]
    if not missing_modules:
        return
    message = f"{feature} needs {', '.join(missing_modules)}."
    if "onnxruntime" in missing_modules:
        message += (
            " onnxruntime has no build for Python 3.15, so install UTL under Python 3.14"
            f" (this is {platform.python_version()})."
        )
    raise UTLError(f'{message} Run this in UTL\'s directory: pip install ".[{extra}]"')
