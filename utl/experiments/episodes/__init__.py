"""`utl episodes`: few-shot episodes with five known and five unknown classes."""

from utl.experiments.episodes.sampling import EpisodeSampler as EpisodeSampler
