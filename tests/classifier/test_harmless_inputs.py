"""Seeded properties: pools of known images, rare classes and unrelated rejects do no harm."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import functional

import utl
from tests.encoders.conftest import dino, hub, siglip  # noqa: F401
from utl.encoders.backbone import Backbone

CLASS_COUNT = 8
SEEDS = range(2)


class FeatureSampler:
    """Samples overlapping classes. `shift` scales a domain shift that differs by class."""

    def __init__(self, backbone, seed):
        self.backbone = backbone
        self.generator = torch.Generator().manual_seed(seed)
        self.centers = self.sample_noise(2 * CLASS_COUNT)
        self.shifts = self.sample_noise(2 * CLASS_COUNT)

    def sample_noise(self, count):
        return torch.randn(count, self.backbone.dim, generator=self.generator)

    def sample_classes(self, labels, count, shift=0.0):
        labels = torch.tensor(labels).repeat_interleave(count)
        means = self.centers[labels] + shift * self.shifts[labels]
        return self.normalize_features(1 + means + 0.7 * self.sample_noise(len(labels)))

    def sample_burst(self, features):
        noise = self.sample_noise(8)
        return self.normalize_features(features + 0.2 * functional.normalize(noise))

    def normalize_features(self, features):
        return self.backbone.join(list(map(functional.normalize, self.backbone.split(features))))

    def prepare_fit(self, sizes=(16,) * CLASS_COUNT):
        """Return a function that fits the same shots, with the keyword arguments of `fit`."""
        shots = torch.cat([self.sample_classes([label], size) for label, size in enumerate(sizes)])
        labels = np.repeat(range(len(sizes)), sizes)

        def fit_classifier(settings=None, **inputs):
            classifier = utl.OpenSetClassifier(
                "prototypes", backbone=self.backbone, settings=settings
            )
            return classifier.fit(shots, labels, **inputs)

        return fit_classifier


def compute_accept_rate(classifier, features):
    return np.mean(classifier.predict(features) != -1)


@pytest.fixture
def create_sampler(siglip, dino):  # noqa: F811
    backbone = Backbone.load("hf-hub:tiny/siglip+timm:tiny/dino", "cpu")
    return functools.partial(FeatureSampler, backbone)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("class_image_count", "other_count"), [(40, 0), (40, 10), (12, 3), (3, 0), (10, 0), (1, 9)]
)
def test_a_pool_of_known_images_keeps_a_shifted_class(
    create_sampler, seed, class_image_count, other_count
):
    sampler = create_sampler(seed)
    fit_classifier = sampler.prepare_fit()
    baseline = fit_classifier()
    losses = []
    for label in range(4):
        features = sampler.sample_classes([label], 100, shift=0.4)
        other_features = sampler.sample_classes([3, 4, 5, 6, 7] * 2, 1)
        pool = torch.cat([features[:class_image_count], other_features[:other_count]])
        pooled = fit_classifier(unlabelled=pool)
        losses.append(
            compute_accept_rate(baseline, features) - compute_accept_rate(pooled, features)
        )
    assert np.mean(losses) <= 0.03
    assert max(losses) < 0.3


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("images_per_class", [0, 10])
def test_a_burst_just_above_the_threshold_stays_accepted(create_sampler, seed, images_per_class):
    sampler = create_sampler(seed)
    fit_classifier = sampler.prepare_fit()
    baseline = fit_classifier()
    candidates = sampler.sample_classes([0], 200)
    frames = sampler.sample_burst(candidates[baseline.score_samples(candidates).argsort()[40]])
    other_features = sampler.sample_classes(range(CLASS_COUNT + 4), images_per_class)
    pooled = fit_classifier(unlabelled=torch.cat([frames, other_features]))
    assert compute_accept_rate(pooled, frames) >= compute_accept_rate(baseline, frames) - 1 / 8


@pytest.mark.parametrize("seed", SEEDS)
def test_rejects_that_resemble_nothing_change_nothing(create_sampler, seed):
    sampler = create_sampler(seed)
    fit_classifier = sampler.prepare_fit()
    baseline = fit_classifier()
    rejects = sampler.normalize_features(sampler.sample_noise(1) + 0.3 * sampler.sample_noise(24))
    with_rejects = fit_classifier(reject=rejects)
    labels = range(CLASS_COUNT)
    for features in (sampler.sample_classes(labels, 100, shift) for shift in (0, 0.8)):
        assert compute_accept_rate(with_rejects, features) == pytest.approx(
            compute_accept_rate(baseline, features), abs=0.01
        )


def test_shot_offsets_raise_the_accept_rate_of_rare_classes(create_sampler):
    rates = []
    for seed in range(6):
        sampler = create_sampler(seed)
        fit_classifier = sampler.prepare_fit([2, 3, 4] + [16] * 5)
        features = sampler.sample_classes(range(3), 100)
        classifiers = fit_classifier({"TRAINER.OPENPROTOTYPES.SHOT_OFFSET": 0}), fit_classifier()
        rates.append([compute_accept_rate(classifier, features) for classifier in classifiers])
    rate_without_offsets, rate = np.mean(rates, axis=0)
    assert rate_without_offsets < 0.88 < rate


def test_classes_of_equal_size_get_no_shot_offsets(create_sampler):
    classifier = create_sampler(0).prepare_fit([5] * CLASS_COUNT)()
    assert not any("offsets" in name for name in classifier.model_.tensors)
