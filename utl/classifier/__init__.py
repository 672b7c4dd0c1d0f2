"""An open-set classifier for user-supplied images: fit, predict, evaluate and export."""
