import numpy as np
import pytest
import torch
from PIL import Image

from tests.problems import make_digit_support_set
from utl.cache.device_crops import resize_crop
from utl.cache.feature_extractor import FeatureExtractor
from utl.images.image_ref import ImageRef, Sample
from utl.images.transforms import Preprocessing
from utl.learning import batch_source
from utl.learning.batch_source import FRESH_CROPS, BatchConfig, create_batch_source
from utl.learning.support_set import SupportSet, create_generator


def make_noise_support_set(backbone, image_count=6):
    pixels = np.random.RandomState(0).randint(0, 256, (image_count, 40, 48, 3), dtype=np.uint8)
    samples = [Sample(ImageRef("noise", image), label) for label, image in enumerate(pixels)]
    return SupportSet(samples, FeatureExtractor(backbone), seed=1)


@pytest.mark.parametrize(("shot_count", "batch_sizes"), [(1, [6]), (8, [32]), (16, [32, 32, 32])])
def test_partial_batch_is_dropped_unless_it_is_the_only_one(backbone, shot_count, batch_sizes):
    source = create_batch_source(make_digit_support_set(backbone, shot_count), BatchConfig())
    assert [len(batch.labels) for batch in source.iter_batches(0)] == batch_sizes
    assert len(source) == len(batch_sizes)


@pytest.mark.parametrize(
    ("crops", "view_count", "cached_count"), [(0, 1, 6), (2, 2, 12), (FRESH_CROPS, 9, 0)]
)
def test_crops_sets_the_number_of_distinct_views(backbone, crops, view_count, cached_count):
    support_set = make_noise_support_set(backbone)
    source = create_batch_source(support_set, BatchConfig(shuffle=False, crops=crops))
    features = torch.stack([next(source.iter_batches(epoch)).features[0] for epoch in range(9)])
    assert len(features.unique(dim=0)) == view_count
    assert len(support_set.feature_extractor.store) == cached_count


@pytest.mark.parametrize("max_resident_bytes", [0, 2**28])
def test_batches_follow_the_seeded_order_and_views(backbone, monkeypatch, max_resident_bytes):
    monkeypatch.setattr(batch_source, "MAX_RESIDENT_BYTES", max_resident_bytes)
    support_set = make_noise_support_set(backbone, 40)
    config = BatchConfig(batch_size=19, crops=3)
    views = config.make_random_crops(3)
    generator = create_generator("batches", 1, 7)
    expected_batches = torch.randperm(40, generator=generator)[:38].split(19)
    batches = create_batch_source(support_set, config).iter_batches(7)
    for batch, indices in zip(batches, expected_batches, strict=True):
        batch_views = [views[index] for index in torch.randint(3, [19], generator=generator)]
        assert batch.rows.tolist() == batch.labels.tolist() == indices.tolist()
        assert torch.equal(batch.features, support_set.load_features(indices, batch_views))


@pytest.mark.parametrize("size", [(64, 64), (500, 375)])
def test_device_resampling_matches_pillow(size):
    coarse = np.random.RandomState(0).randint(30, 226, (12, 12, 3), dtype=np.uint8)
    array = np.array(Image.fromarray(coarse).resize(size))
    image = ImageRef("gradient", array)
    preprocessing = Preprocessing()
    for view in BatchConfig().make_random_crops(8):
        box, is_flipped = view.sample_crop(image.key, *size)
        crop = resize_crop(torch.from_numpy(array).permute(2, 0, 1), box, is_flipped, preprocessing)
        expected = torch.tensor(view.load_pixels(image, [preprocessing])[0]).permute(2, 0, 1)
        assert (crop.round() - expected).abs().max() <= 1
