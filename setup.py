"""Installs the plugin's directories inside `utl_dassl`.

At the top level, `trainers`, `datasets` and `configs` would clash with CoOp's and Hugging Face's.
"""

from setuptools import find_packages, setup

PLUGIN_PACKAGES = {f"utl_dassl.{name}": name for name in ("trainers", "datasets", "configs")}

setup(
    packages=[*find_packages(include=["utl", "utl.*"]), "utl_dassl", *PLUGIN_PACKAGES],
    package_dir={"utl": "utl", "utl_dassl": "utl_dassl", **PLUGIN_PACKAGES},
    package_data={
        "utl": ["py.typed", "resources/**/*", "web/page/*"],
        "utl_dassl.configs": ["**/*.yaml"],
    },
    include_package_data=False,
)
