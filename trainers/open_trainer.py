"""The base class of the trainers in utl.py and open_methods.py."""

from utl_dassl import api


class OpenTrainer(api.MethodTrainer):
    """An override here, such as of `load_backbone`, applies to the trainer of every method."""
