"""Any registered Dassl dataset, split by a seed into known and unknown classes."""

from utl_dassl import api


@api.register_dataset
class OpenSplit(api.SplitDataset):
    """DATASET.BASE is the dataset, NUM_KNOWN the known-class count, and SPLIT the seed."""
