import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.nn import functional

from tests.problems import make_clusters
from tests.synthetic_datasets import make_noise
from utl.images import duplicates
from utl.images.duplicates import cluster_duplicates, match_duplicates
from utl.images.perceptual_hash import compute_perceptual_hash


def make_scene(seed):
    """Return smooth random patches around a base color, both seeded by `seed`."""
    patches = make_noise(seed, size=10) // 3 + make_noise(seed, 1, size=1) // 2
    return Image.fromarray(patches).resize((160, 120), Image.Resampling.BICUBIC)


def recompress_image(pil_image):
    pil_image.resize((100, 75)).save(content := io.BytesIO(), "JPEG", quality=40)
    return Image.open(content)


TRANSFORMS = {
    "recompressed": recompress_image,
    "flipped": ImageOps.mirror,
    "flipped and rotated": lambda pil_image: ImageOps.mirror(pil_image).rotate(10),
    "rotated by 90 degrees": lambda pil_image: pil_image.rotate(90, expand=True),
    "cropped": lambda pil_image: pil_image.crop((4, 12, 140, 114)),
    "darker": lambda pil_image: ImageEnhance.Brightness(pil_image).enhance(0.7),
}


def compute_hashes(pil_images):
    return torch.from_numpy(
        np.stack([compute_perceptual_hash(pil_image) for pil_image in pil_images])
    )


def iter_camera_frames(seeds, background=0, with_object=True):
    """Yield frames of a fixed camera: sensor noise, and a small object at a random position."""
    for seed in seeds:
        frame = make_scene(background)
        rng = np.random.default_rng(seed)
        if with_object:
            frame.paste(
                make_scene(seed + 50).crop((0, 0, 16, 16)), rng.integers(5, 100, 2).tolist()
            )
        sensor_noise = rng.normal(0, 3, (120, 160, 3))
        yield Image.fromarray((np.asarray(frame) + sensor_noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_duplicates_match_the_reference_hashes_and_new_images_do_not(kind):
    originals = compute_hashes(map(make_scene, range(8)))
    transformed = map(TRANSFORMS[kind], map(make_scene, range(5, 11)))
    assert (
        match_duplicates(compute_hashes(transformed), originals).tolist()
        == [True] * 3 + [False] * 3
    )


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_each_image_and_its_duplicate_form_a_cluster(kind):
    images = list(map(make_scene, range(8)))
    cluster_ids = cluster_duplicates(
        compute_hashes([*images, *map(TRANSFORMS[kind], images)]), high_recall=True
    )
    assert torch.equal(cluster_ids[:8], cluster_ids[8:]) and len(cluster_ids.unique()) >= 5


def test_recompressed_image_matches_references_that_include_flips():
    images = list(map(make_scene, range(8)))
    originals = compute_hashes([*images, *map(ImageOps.mirror, images)])
    assert match_duplicates(compute_hashes(map(recompress_image, images)), originals).all()


@pytest.mark.parametrize("items", [True, False])
def test_fixed_camera_frames_are_not_duplicates(items):
    hashes = compute_hashes(iter_camera_frames(range(16), with_object=items))
    assert len(cluster_duplicates(hashes).unique()) >= 15
    assert not match_duplicates(
        compute_hashes(iter_camera_frames(range(16, 32), with_object=items)), hashes
    ).any()
    assert match_duplicates(hashes[:3], hashes).all()


def test_fixed_scene_in_part_of_a_class_makes_no_new_frame_a_duplicate():
    hashes = compute_hashes(
        [*iter_camera_frames(range(5), with_object=False), *map(make_scene, range(1, 11))]
    )
    assert not match_duplicates(
        compute_hashes(iter_camera_frames(range(16, 32), with_object=False)), hashes
    ).any()


def test_distinct_images_of_a_small_class_with_similar_colors_stay_apart():
    pixels = [make_noise(seed, size=10) // 3 + offset for seed, offset in enumerate((40, 40, 150))]
    hashes = compute_hashes(Image.fromarray(array).resize((160, 120)) for array in pixels)
    assert cluster_duplicates(hashes, torch.eye(3), high_recall=True).tolist() == [0, 1, 2]


def test_bursts_of_more_than_six_frames_are_one_cluster_each():
    subjects = make_clusters([6])[0].repeat_interleave(12, dim=0)
    noise = torch.randn(subjects.shape, generator=torch.Generator().manual_seed(0))
    cluster_ids = cluster_duplicates(features=functional.normalize(subjects + 0.003 * noise))
    assert cluster_ids.unique(return_inverse=True)[1].tolist() == np.repeat(range(6), 12).tolist()


def test_clustering_is_not_transitive():
    angles = 0.03 * torch.arange(100)  # each is within the duplicate radius of the next
    cluster_ids = cluster_duplicates(features=torch.stack([angles.cos(), angles.sin()], dim=1))
    assert len(cluster_ids.unique()) >= 5


def test_hash_is_invariant_to_flips_and_transposes():
    pil_image = make_scene(0).resize((48, 48))
    transposed = [pil_image.transpose(method) for method in Image.Transpose]
    assert (compute_hashes(transposed).int() - compute_hashes([pil_image]).int()).abs().max() <= 1


def test_pair_search_needs_a_bounded_number_of_comparisons_per_vector(monkeypatch):
    features, _ = make_clusters([6000])
    jitter = 0.01 * torch.randn(100, 32, generator=torch.Generator().manual_seed(0))
    features = torch.cat([features, functional.normalize(features[:100] + jitter)])
    comparison_counts = []
    distances = duplicates.compute_cosine_distances
    monkeypatch.setattr(
        duplicates,
        "compute_cosine_distances",
        lambda a, b: comparison_counts.append(len(a) * len(b)) or distances(a, b),
    )
    pairs = duplicates.find_close_pairs(features, 0.005).sort().values.unique(dim=0)
    assert pairs.tolist() == [[index, 6000 + index] for index in range(100)]
    assert sum(comparison_counts) <= len(features) * duplicates.LEAF_SIZE * duplicates.TREE_COUNT
