"""Images that were picked for review are learned, and set neither the threshold nor a rate."""

import shutil

import pytest
import torch

from tests.classifier.synthetic_images import write_classes
from tests.conftest import assert_cli_error, invoke_cli
from utl.classifier.fitting.adaptation import adapt_model
from utl.classifier.fitting.refit import refit_model
from utl.classifier.inputs.training_inputs import TrainingInputs
from utl.classifier.samples import SampleTable
from utl.common.errors import UTLError
from utl.data.records import REJECT_LABEL, ImageRecord
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef

NAMES = ["red", "green", "blue"]


@pytest.fixture
def train_directory(tmp_path):
    return write_classes(tmp_path / "images", NAMES)


@pytest.fixture
def new(tmp_path):
    return write_classes(tmp_path / "new", [*NAMES, "yellow", "cyan"], first=8, count=4)


@pytest.fixture
def review(tmp_path):
    def write_review(*rows):
        lines = ["path,label,picked for review", *(f"{row},yes" for row in rows)]
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        return tmp_path / "labels.csv"

    return write_review


ROWS = [
    *(f"new/cyan/{index}.png,red" for index in (8, 9)),  # which score far below the others
    *(f"new/yellow/{index}.png,yellow" for index in (8, 9, 10)),
    *(f"new/blue/{index}.png,(refuse)" for index in (8, 9)),
]


def test_picked_images_are_trained_on_and_excluded_from_calibration(
    classifier, train_directory, new, review
):
    fitted = classifier("prototypes").fit([train_directory, review(*ROWS)])
    model = fitted.model_
    assert fitted.predict(new / "yellow" / "11.png").tolist() == ["yellow"]
    assert [row["images"] for row in model.metadata.class_metrics] == [8, 8, 10, 3]
    assert model.out_of_fold_scores.labels.bincount().tolist() == [8, 8, 8]
    assert fitted.threshold_ == pytest.approx(
        model.out_of_fold_scores.find_threshold_for_tpr(0.95).threshold
    )
    assert model.penalty and fitted.false_accept_ is None
    assert fitted.expected_["yellow"]["kept"] is None
    assert not [name for name, *_ in fitted.suspects_ if str(new) in name]

    pool = torch.from_numpy(fitted.transform(list_images(new)))
    assert adapt_model(
        model, SampleTable.from_inputs(pool)
    ).out_of_fold_scores.labels.bincount().tolist() == [8, 8, 8]
    assert refit_model(model, [], []).out_of_fold_scores.labels.bincount().tolist() == [8, 8, 8]


def test_fit_reports_picked_images_and_all_commands_exclude_them_from_rates(
    weights_file, model, train_directory, new, review
):
    labels = review(*ROWS)
    words = ["-o", model, "--backbone", weights_file, "--method", "prototypes"]
    output = invoke_cli("fit", train_directory, labels, *words).stdout
    assert "picked for review (7)" in output and "false-accept rate" in output
    assert_cli_error(invoke_cli("fit", labels, *words), "picked for review")
    assert_cli_error(
        invoke_cli("fit", train_directory, labels, *words, "--false-accept", 0.4),
        "--false-accept 0.4",
    )
    assert_cli_error(invoke_cli("calibrate", model, labels, "-o", model), str(labels))
    assert "picked for review" in invoke_cli("evaluate", model, review("new/red/8.png,red")).stderr


def read_inputs(*sources, **options):
    inputs = TrainingInputs.from_paths(sources, **options)
    names = ["/".join(image.name.split("/")[-3:]) for image in inputs.samples.images]
    labels = [
        [*inputs.classes.labels, REJECT_LABEL][index] for index in inputs.samples.labels.tolist()
    ]
    picked = {names[index] for index in inputs.samples.is_picked.nonzero()[:, 0].tolist()}
    return dict(zip(names, labels, strict=True)), picked, inputs


def test_training_image_remains_a_calibration_sample_unless_its_role_changes(
    train_directory, new, review
):
    labels = review(
        *("images/red/0.png,red", "images/red/1.png,Green", "images/red/2.png,(refuse)"),
        *("images/red/3.png,pink", "images/red/4.png,(unlabelled)", "new/red/8.png,(unlabelled)"),
        *("new/cyan/8.png,(refuse)", "new/cyan/9.png,blue"),
    )
    for sources in ((train_directory, labels), (labels, train_directory)):
        result, picked, inputs = read_inputs(*sources, reject_paths=[new / "cyan"])
        moved = [result[f"images/red/{index}.png"] for index in range(5)]
        assert moved == ["red", "green", REJECT_LABEL, "pink", "red"]
        assert (result["new/cyan/8.png"], result["new/cyan/9.png"]) == (REJECT_LABEL, "blue")
        assert picked == {"images/red/2.png", "images/red/3.png", "new/cyan/9.png"}
        assert len(inputs.samples.images) == 28 and not inputs.pool


@pytest.mark.parametrize("mark", ["yes", ""])
def test_a_lists_class_may_lie_in_the_unlabelled_directory(train_directory, new, tmp_path, mark):
    rows = [f"new/yellow/8.png,yellow,{mark}", f"new/cyan/8.png,(refuse),{mark}"]
    (tmp_path / "l.csv").write_text("\n".join(["path,label,Picked for review", *rows]))
    result, _, inputs = read_inputs(train_directory, tmp_path / "l.csv", pool_paths=[new])
    assert (result["new/yellow/8.png"], result["new/cyan/8.png"]) == ("yellow", REJECT_LABEL)
    assert len(inputs.pool) == 20


def test_rejected_images_still_count_among_the_pools_unknowns(classifier, train_directory, new):
    first, pool = classifier("prototypes").fit(train_directory).model_, list_images(new)
    unreviewed, reviewed = (
        refit_model(first, [], pool),
        refit_model(first, make_annotations(new, REJECT_LABEL), pool),
    )
    assert unreviewed.tensors["pile.weight"] == reviewed.tensors["pile.weight"] > 0


def make_annotations(new, label, directory="yellow"):
    return [ImageRecord(image, label, is_picked=True) for image in list_images(new / directory)]


def test_a_refit_equals_a_fit_on_the_directory_and_the_list(
    classifier, train_directory, new, review
):
    rows = [f"new/yellow/{index}.png,yellow" for index in range(8, 12)]
    baseline = (
        classifier(keep=0.9).fit([train_directory, review(*rows)], unlabelled=new / "cyan").model_
    )
    first = classifier(keep=0.9).fit(train_directory).model_
    refitted = refit_model(first, make_annotations(new, "yellow"), list_images(new / "cyan"))
    assert refitted.metadata.labels == baseline.metadata.labels and refitted.metadata.keep == 0.9
    assert refitted.metadata.threshold == pytest.approx(baseline.metadata.threshold, rel=1e-4)


def test_a_refit_keeps_integers_words_and_groups(classifier, train_directory, new):
    images, labels = list_images(train_directory), [7] * 8 + [0] * 8 + [2] * 8
    first = classifier("prototypes", names={7: "blue", 0: "green", 2: "red"})
    first = first.fit(images, labels, groups=[index // 2 + 1 for index in range(24)]).model_
    moved = ImageRecord(ImageRef(images[0].name), "2", is_picked=True)
    decided = [*make_annotations(new, "yellow"), *make_annotations(new, "8", "cyan"), moved]
    refitted = refit_model(first, decided, [])
    named = dict(zip(refitted.metadata.labels, refitted.metadata.class_names, strict=True))
    assert named == {0: "green", 2: "red", 7: "blue", 8: "8", 9: "yellow"}
    for key, row in first.training_index.index_by_key.items():
        assert (
            refitted.training_index.user_groups[refitted.training_index.index_by_key[key]]
            == first.training_index.user_groups[row]
            != 0
        )


def test_refit_reports_missing_images_and_finds_moved_images(classifier, train_directory, tmp_path):
    first = classifier("prototypes").fit(train_directory).model_
    shutil.move(train_directory / "red", tmp_path / "elsewhere")
    with pytest.raises(UTLError, match=r"(?s)8 of 24.*red/3.png"):
        refit_model(first, [], [])
    result = first.training_index.with_relocated_files(list_images(tmp_path / "elsewhere"))
    assert all(map(result.find_image, range(24)))


def test_a_calibrated_model_is_calibrated_again(classifier, train_directory, new, tmp_path):
    there = write_classes(tmp_path / "there", NAMES, first=20)
    first = classifier("prototypes", keep=0.9).fit(train_directory).calibrate(there)
    refitted = refit_model(
        first.model_,
        [*make_annotations(new, REJECT_LABEL), *make_annotations(there, "red", "red")],
        [],
    )
    assert (
        len(refitted.training_index.labels) == 28
    )  # it has not learned from those that set the threshold
    results = refitted.predict_features(torch.from_numpy(first.transform(list_images(there))))
    scores = sorted(prediction.score for prediction in results)
    assert scores[1] < refitted.metadata.threshold < scores[2]  # rank 2.5 of 24 keeps 90%
