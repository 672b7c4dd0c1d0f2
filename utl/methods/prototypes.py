"""`prototypes`: whitened class prototypes, from image features only and without training.

`docs/utl-plus.md` has the equations.
"""

from __future__ import annotations

from utl.methods.ensemble import EnsembleMethod, EnsembleSettings


class VisualPrototypes(EnsembleMethod):
    name = "prototypes"
    trainer = "OpenPrototypes"
    Settings = EnsembleSettings
    needs_text = False
