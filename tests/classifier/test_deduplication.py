import pytest
import torch
from PIL import ImageOps

from tests.classifier.synthetic_images import make_smooth_image, run_evaluate, write_classes
from tests.images.test_duplicates import iter_camera_frames
from tests.problems import make_clusters
from utl.classifier.fitting.deduplication import find_groups
from utl.classifier.samples import SampleTable


def test_flipped_rotated_and_recompressed_duplicates_count_as_one_image(fit, tmp_path):
    directory = write_classes(tmp_path / "copies", "ab", count=3, draw=make_smooth_image)
    for label, name in enumerate("ab"):
        for index in range(3):
            flipped = ImageOps.mirror(make_smooth_image(label, index))
            flipped.resize((90, 90)).save(directory / name / f"{index} flipped.jpg", quality=60)
            flipped.rotate(90).save(directory / name / f"{index} turned.png")
    assert "should keep 85.7%" in fit("--method", "prototypes", directory=directory).stdout
    exact = fit("--method", "prototypes", "--copies", "exact", directory=directory)
    assert "should keep 94.7%" in exact.stdout


def test_a_fixed_cameras_frames_are_fitted_and_all_new_ones_are_scored(fit, model, tmp_path):
    def make_frame(label, index):
        return next(iter_camera_frames([100 * label + index], with_object=label > 0))

    train = write_classes(tmp_path / "train", ["empty", "item"], count=12, draw=make_frame)
    assert fit("--method", "prototypes", directory=train).exit_code == 0
    metrics = run_evaluate(
        model, write_classes(tmp_path / "test", ["empty", "item"], 20, 8, make_frame)
    )
    assert [row["images"] for row in metrics["classes"]] == [8, 8]


def test_low_variance_class_is_not_merged_among_high_variance_classes():
    tight, mixed = make_clusters([12], noise=0.2)[0], make_clusters([1] * 40, first=1)[0]
    labels = torch.tensor([0] * 12 + [1] * 20 + [2] * 20)
    groups = find_groups(SampleTable.from_inputs(torch.cat([tight, mixed]), labels.tolist()))
    assert groups.tolist() == list(range(52))


def test_explicit_groups_share_a_fold_and_count_once(classifier):
    features, labels = make_clusters([8, 8])
    groups = ["a"] * 4 + ["b"] * 4 + ["c"] * 4 + ["d"] * 4
    assert classifier("prototypes").fit(features, labels, groups=groups).keep_ == pytest.approx(0.8)
    ungrouped = classifier("prototypes").fit(features, labels, groups=[None, float("nan")] * 8)
    assert ungrouped.keep_ == pytest.approx(16 / 17)


def test_the_users_groups_are_final_and_a_duplicate_without_one_joins_its_original():
    features, labels = make_clusters([8])
    features[2], features[7] = features[1], features[4]
    groups = find_groups(SampleTable.from_inputs(features, labels.tolist(), [*"aabbcc", "", ""]))
    assert (groups[:, None] == groups).sum(dim=1).tolist() == [2, 2, 2, 2, 3, 3, 1, 3]


def test_a_missing_value_of_pandas_is_no_group(classifier):
    pandas = pytest.importorskip("pandas", reason="pandas is not installed")
    groups = pandas.array([pandas.NA] * 16, dtype="string")
    assert classifier("prototypes").fit(*make_clusters([8, 8]), groups=groups).keep_ == 16 / 17
