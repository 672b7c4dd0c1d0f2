"""The API of `utl review`, without a browser."""

import io
import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.classifier.synthetic_images import run_predict, write_classes
from tests.conftest import PROJECT_ROOT, assert_cli_error, invoke_cli
from tests.release.inputs import make_clip_state_dict, write_fit_inputs, write_train_and_test_images
from tests.web.conftest import (
    CLASSES,
    assert_clean_exit,
    hash_image,
    load_refitted_model,
    read_training_labels,
    swap_files,
)
from utl.classifier.model import Prediction
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL
from utl.images.file_discovery import list_images
from utl.web.queues import build_queues


def list_png_files(directory):
    return sorted(directory.rglob("*.png"))


def test_queues_match_a_hand_computed_example():
    """The known scores have a std of 0.5, so `near` covers scores within 1 of the threshold."""
    out_of_fold = SimpleNamespace(
        scores=torch.tensor([11.0, 12, -50]), labels=torch.tensor([0, 1, -1])
    )
    metadata = SimpleNamespace(threshold=10, class_distance=0.1)
    training_index = SimpleNamespace(features=torch.eye(6)[5:])
    samples = {  # (score, top-1 probability, axis of the one-hot feature)
        "a": (1, 0.9, 0),
        "b": (2, 0.9, 1),
        "c": (3, 0.9, 0),
        "d": (4, 0.9, 1),
        "e": (9.9, 0.9, 1),
        "f": (6, 0.9, 2),
        "g": (9.2, 0.9, 3),
        "h": (10.1, 0.9, 5),
        "i": (12, 0.7, 5),
        "j": (12, 0.55, 5),
        "k": (13, 0.9, 5),
        "l": (11.5, 0.9, 5),
        "m": (10.5, 0.9, 4),
        "n": (10.6, 0.9, 4),
    }
    stub_predictions = {
        name: Prediction(None, 0, score, [(0, probability), (1, 1 - probability)])
        for name, (score, probability, _) in samples.items()
    }
    features = {name: torch.eye(6)[axis] for name, (*_, axis) in samples.items()}
    stub = SimpleNamespace(
        metadata=metadata, out_of_fold_scores=out_of_fold, training_index=training_index
    )
    queues = build_queues(stub, stub_predictions, features)
    assert queues.groups == [["b", "d", "e"], ["a", "c"]]
    # m covers n, and a training image covers h.
    assert queues.near[:2] == ["m", "g"] and sorted(queues.near[2:]) == ["h", "n"]
    assert (queues.close, queues.sample) == (["j", "i"], ["k", "l"])


def test_predictions_match_utl_predict_and_unknowns_are_clustered(
    start_review, model_path, review_directory
):
    client = start_review(model_path, review_directory)
    page_data = client("/api/model").body
    for row in run_predict(model_path, review_directory):
        record = page_data["images"][hash_image(row["path"])]
        assert record["prediction"] == (row["label"] or REJECT_LABEL)
        assert record["score"] == pytest.approx(row["score"], abs=1e-3)
    groups = [set(group) for group in page_data["queues"]["groups"]]
    assert all(
        set(map(hash_image, list_png_files(review_directory / name))) in groups
        for name in ("yellow", "cyan")
    )
    assert page_data["unknown"] == "(unknown)" and not page_data["queues"]["suspects"]
    assert client("/api/groups/0/guess").body.strip()
    neighbors = client(
        f"/api/images/{hash_image(review_directory / 'unknown/8.png')}/neighbors"
    ).body
    assert [neighbor["label"] for neighbor in neighbors] == ["unknown"] * 3
    assert Image.open(io.BytesIO(client(f"/api/images/{neighbors[0]['id']}").body)).format == "JPEG"


def test_only_review_images_and_same_origin_requests_are_served(
    start_review, model_path, review_directory, annotation_path, tmp_path
):
    foreign_path = write_classes(tmp_path / "other", ["a"], first=50, count=1) / "a" / "50.png"
    client = start_review(model_path, review_directory)
    image_path = review_directory / "cyan" / "8.png"
    for path in (
        hash_image(foreign_path),
        image_path,
        "..%2F..%2Fmodel.safetensors",
        f"{hash_image(foreign_path)}/neighbors",
    ):
        assert client(f"/api/images/{path}").status == 404
    for path in ("/page/..%2Fserver.py", "/?name=../server.py", "/docs", "/api/groups/99/guess"):
        assert client(path).status == 404
    assert client.post_labels([foreign_path], "a").body["unavailable"] == [hash_image(foreign_path)]
    for headers in (
        *({"Host": host} for host in ("other.example", "localhost.other.example", "[", "")),
        *({"Origin": origin} for origin in ("http://other.example", "null", "http://127.0.0.1:1")),
        *({"Sec_Fetch_Site": site} for site in ("cross-site", "same-site")),
    ):
        assert client(f"/api/images/{hash_image(image_path)}", **headers).status == 403
        assert (
            client("/api/decisions", {hash_image(image_path): {"label": "a"}}, **headers).status
            == 403
        )
    assert not annotation_path.exists()
    assert client("/", Sec_Fetch_Site="cross-site", Sec_Fetch_Mode="navigate").status == 200
    for host in ("localhost:9000", "[::1]:9000"):  # as with port forwarding
        assert client("/api/model", Host=host, Origin=f"http://{host}").status == 200


def test_labels_take_the_canonical_spelling(
    start_review, model_path, review_directory, annotation_path
):
    client = start_review(model_path, review_directory)
    paths = list_png_files(review_directory / "cyan")
    for path, raw_label in zip(
        paths, ["青い 鳥", "UNKNOWN", " Sea  green", "sea_Green", "(Refuse)"], strict=False
    ):
        response = client.post_labels([path], raw_label)
    assert [record.label for record in read_manifest(annotation_path)] == [
        "青い_鳥",
        "unknown",
        *["Sea green"] * 2,
        REJECT_LABEL,
    ]
    assert response.body["classes"] == ["Sea green"]
    for raw_label in ("", " _ ", "#N/A", "a\0b"):
        assert client.post_labels(paths, raw_label).status == 422


def test_refit_learns_annotations_and_reports_changes(
    start_review, model_path, train_directory, review_directory, annotation_path
):
    original_bytes = {
        path: path.read_bytes()
        for path in [
            model_path,
            *list_png_files(review_directory),
            *list_png_files(train_directory),
        ]
    }
    client = start_review(model_path, review_directory)
    client.post_labels(list_png_files(review_directory / "yellow")[:4], "yellow")
    client.post_labels(list_png_files(review_directory / "cyan")[:2], REJECT_LABEL)
    client.post_labels(list_png_files(review_directory / "cyan")[2:3], UNLABELLED_LABEL)
    assert client.run_refit() is None
    refitted = load_refitted_model(annotation_path)
    report = client("/api/model").body["report"]
    assert (
        len(refitted.training_index.labels) == 24 + 6
        and len(refitted.training_index.pool_keys) == 30 - 6
    )
    assert refitted.out_of_fold_scores.labels.bincount().tolist() == [8, 8, 0, 8]
    pairs = zip(
        run_predict(model_path, review_directory),
        run_predict(report["saved"], review_directory),
        strict=True,
    )
    changed = {
        hash_image(old_row["path"]): old_row["label"] or REJECT_LABEL
        for old_row, new_row in pairs
        if old_row["label"] != new_row["label"]
    }
    assert (
        report["previous"] == changed
        and hash_image(list_png_files(review_directory / "yellow")[0]) in changed
    )
    assert original_bytes == {path: path.read_bytes() for path in original_bytes}

    cli_args = [
        "--unlabelled",
        review_directory,
        "--method",
        "prototypes",
        "--backbone",
        refitted.metadata.backbone,
    ]
    invoke_cli(
        "fit",
        train_directory,
        annotation_path,
        "-o",
        annotation_path.with_name("model-reviewed-9.safetensors"),
        *cli_args,
    )
    assert load_refitted_model(annotation_path, 9).metadata.threshold == pytest.approx(
        refitted.metadata.threshold, rel=1e-4
    )

    client.post_labels(list_png_files(review_directory), None)
    assert (
        client.run_refit() is None
        and list(load_refitted_model(annotation_path, 2).metadata.labels) == CLASSES
    )


def test_second_review_excludes_picked_images_from_calibration(
    start_review, model_path, review_directory, annotation_path
):
    first = start_review(model_path, review_directory)
    first.post_labels(list_png_files(review_directory / "cyan")[:2], "unknown")
    first.run_refit()
    second = start_review(
        annotation_path.with_name("model-reviewed-1.safetensors"),
        review_directory,
        output=annotation_path.with_name("second.csv"),
    )
    assert second("/api/model").body["notes"][0].startswith("2 ")
    assert len(second("/api/model").body["queues"]["all"]) == 28
    second.post_labels(list_png_files(review_directory / "cyan")[:1], CLASSES[0])
    assert second.run_refit() is None
    refitted = load_refitted_model(annotation_path, 2)
    assert [row["images"] for row in refitted.metadata.class_metrics] == [9, 9, 8]
    assert refitted.out_of_fold_scores.labels.bincount().tolist() == [8, 8, 8]


def test_mislabelled_training_image_is_a_suspect_and_can_be_relabelled(
    start_review, classifier, model_path, train_directory, annotation_path
):
    mislabelled = (train_directory / CLASSES[0] / "0.png").rename(
        train_directory / "unknown" / "odd.png"
    )
    shutil.copy(mislabelled, train_directory / "unknown" / "odd copy.png")
    classifier.fit(train_directory).save(model_path)
    client = start_review(model_path, train_directory)
    page_data = client("/api/model").body
    assert (
        page_data["queues"]["suspects"][0] == hash_image(mislabelled)
        and not page_data["queues"]["all"]
    )
    record = page_data["images"][hash_image(mislabelled)]
    assert (record["training_label"], record["top"][0][0]) == ("unknown", CLASSES[0])
    client.post_labels([mislabelled], CLASSES[0])
    client.post_labels([train_directory / "unknown" / "1.png"], UNLABELLED_LABEL)
    assert client.run_refit() is None
    for fitted in (
        load_refitted_model(annotation_path),
        classifier.fit([train_directory, annotation_path]).model_,
    ):
        assert fitted.out_of_fold_scores.labels.bincount().tolist() == [8, 8, 8]


def test_refit_fails_if_a_training_image_is_missing(
    start_review, model_path, train_directory, review_directory, annotation_path, tmp_path
):
    moved = train_directory.rename(tmp_path / "moved")
    client = start_review(model_path, review_directory)
    assert "24 of 24" in client.run_refit() and not list(tmp_path.glob("*reviewed*"))
    assert (
        client(f"/api/images/{hash_image(list_png_files(review_directory)[0])}/neighbors").body
        == []
    )
    client = start_review(model_path, review_directory, moved)
    assert client.run_refit() is None
    (moved / "unknown" / "3.png").write_bytes(b"changed")
    assert "unknown/3.png" in client.run_refit()


def test_unreadable_and_deleted_images_are_reported_and_skipped(
    start_review, model_path, review_directory, annotation_path
):
    (review_directory / "broken.png").write_bytes(b"no image")
    shutil.copy(review_directory / "cyan" / "8.png", review_directory / "two\nlines.png")
    client = start_review(model_path, review_directory)
    labelled_path, unlabelled_path, *_ = list_png_files(review_directory / "cyan")
    (note,) = client("/api/model").body["notes"]
    assert "broken.png" in note and "two\\nlines.png" in note
    client.post_labels([labelled_path], REJECT_LABEL)
    url = f"/api/images/{hash_image(unlabelled_path)}"
    labelled_path.unlink()
    unlabelled_path.unlink()
    assert client(url).status == 422
    assert client.run_refit() is None
    assert f"cyan/{labelled_path.name}" in client("/api/decisions").body["warnings"][0]
    assert len(load_refitted_model(annotation_path).training_index.labels) == 24


def test_threshold_curve_matches_the_model_and_refit_keeps_the_target(
    start_review, classifier, model_path, train_directory, review_directory, annotation_path
):
    classifier.fit(train_directory, reject=review_directory / "cyan").save(model_path)
    client = start_review(model_path, review_directory)
    page_data = client("/api/model").body
    steps = page_data["steps"]
    scores = [page_data["images"][image_key]["score"] for image_key in page_data["queues"]["all"]]
    assert classifier.threshold_ in [step["threshold"] for step in steps]
    for step in steps[::10]:
        classifier.threshold_ = step["threshold"]
        assert step["kept"] == pytest.approx(100 * classifier.keep_, abs=0.1)
        assert step["accepted"] == pytest.approx(100 * classifier.false_accept_)
        assert step["kept_interval"][0] <= step["kept"] < step["kept_interval"][1]
        assert step["unknown"] == sum(score < step["threshold"] for score in scores)
    step = min(steps, key=lambda step: abs(step["kept"] - 70))
    for name in ("kept", "accepted", "threshold"):
        typed_step = client(f"/api/threshold?{name}=50").body
        assert typed_step[name] == pytest.approx(50)
    assert client("/api/threshold?kept=101").status == client("/api/threshold").status == 422
    assert client("/api/threshold", {"threshold": "nan"}).status == 422
    client("/api/threshold", {"threshold": step["threshold"]})
    assert (
        client.wait_until_idle()["error"] is None
        and load_refitted_model(annotation_path).metadata.threshold == step["threshold"]
    )
    client.run_refit()
    assert load_refitted_model(annotation_path, 2).metadata.keep == pytest.approx(
        step["kept"] / 100
    )


def test_integer_labels_and_a_single_class(
    start_review, classifier, model_path, train_directory, review_directory, annotation_path
):
    classifier.set_params(names={4: "green"}).fit(
        list_png_files(train_directory / "unknown"), [4] * 8
    ).save(model_path)
    client = start_review(model_path, review_directory)
    assert client("/api/model").body["classes"] == [["4", "green (4)"]]
    client.post_labels(list_png_files(review_directory / "unknown")[:1], "04")
    client.post_labels(list_png_files(review_directory / "yellow"), "yellow")
    assert client.run_refit() is None and load_refitted_model(annotation_path).metadata.labels == [
        4,
        5,
    ]


def test_class_names_that_differ_in_case_stay_distinct(
    start_review, classifier, model_path, train_directory, review_directory, annotation_path
):
    classifier.fit(list_png_files(train_directory), ["Oak"] * 8 + ["oak"] * 8 + ["elm"] * 8).save(
        model_path
    )
    client = start_review(model_path, review_directory)
    client.post_labels(list_png_files(review_directory / CLASSES[0])[:1], "Oak")
    client.post_labels(list_png_files(review_directory / "unknown")[:2], "oak")
    assert client.run_refit() is None
    assert [
        row["images"] for row in load_refitted_model(annotation_path).metadata.class_metrics
    ] == [
        9,
        8,
        10,
    ]


def test_calibration_images_are_in_no_queue(
    start_review, classifier, model_path, review_directory, tmp_path
):
    calibration_directory = write_classes(tmp_path / "there", CLASSES, first=20)
    classifier.calibrate(calibration_directory).save(model_path)
    page_data = start_review(model_path, calibration_directory, review_directory)("/api/model").body
    queued = json.dumps(
        [page_data["queues"][name] for name in ("groups", "near", "close", "sample")]
    )
    assert page_data["notes"][0].startswith("24 ") and not any(
        hash_image(path) in queued for path in list_png_files(calibration_directory)
    )


def test_model_fitted_on_features_can_be_reviewed_but_not_refitted(
    start_review, classifier, model_path, train_directory, review_directory
):
    classifier.fit(
        classifier.transform(list_images(train_directory)), [*"a" * 8, *"b" * 8, *"c" * 8]
    )
    classifier.save(model_path)
    client = start_review(model_path, review_directory)
    assert (
        client(f"/api/images/{hash_image(list_png_files(review_directory)[0])}/neighbors").body
        == []
    )
    assert client.post_labels(list_png_files(review_directory)[:1], "a").status == 200
    assert "utl fit" in client.run_refit()


@pytest.mark.parametrize("name", ["0.2.1/models/utl+.utl", "0.3.0/models/utl+-rejects.utl"])
def test_model_of_an_earlier_release_can_be_reviewed(start_review, name, tmp_path):
    weights = tmp_path / "clip.safetensors"
    save_file(make_clip_state_dict(), weights, metadata={"architecture": "openai"})
    directory = write_train_and_test_images(tmp_path / "old") / "test"
    client = start_review(PROJECT_ROOT / "tests/release" / name, directory, backbone=str(weights))
    page_data = client("/api/model").body
    image_path = directory / "apple" / "8.ppm"
    assert (
        len(page_data["images"]) == 12 and client.post_labels([image_path], "Apple").status == 200
    )
    assert client("/api/try", image_path.read_bytes()).body["top"][0][0] == "apple"
    assert "utl fit" in client.run_refit()
    client("/api/threshold", {"threshold": page_data["steps"][5]["threshold"]})
    assert (
        client.wait_until_idle()["error"] is None
        and len(list(tmp_path.glob("*-reviewed-1.utl"))) == 1
    )


def test_cli_errors_name_the_path(model_path, review_directory, annotation_path):
    assert_cli_error(
        invoke_cli("review", model_path, review_directory / "nothing", "-o", annotation_path),
        str(review_directory / "nothing"),
    )
    assert_cli_error(
        invoke_cli("review", model_path, review_directory, "-o", model_path), str(model_path)
    )
    (review_directory / "broken.png").write_bytes(b"no image")
    cli_args = [review_directory / "broken.png", "-o", annotation_path, "--port", 0, "--no-browser"]
    assert_cli_error(invoke_cli("review", model_path, *cli_args), "broken.png")


def test_paths_may_include_a_csv_list_and_sigint_exits_cleanly(
    start_command, model_path, review_directory, annotation_path, tmp_path
):
    (tmp_path / "some.csv").write_text("path,label\nnew/cyan/8.png,x\nnew/cyan/9.png,x\n")
    cli_args = [
        tmp_path / "some.csv",
        review_directory / "yellow",
        "-o",
        annotation_path,
        "--port",
        0,
        "--no-browser",
    ]
    client = start_command("review", model_path, *cli_args)
    client.wait_until_idle()
    assert len(client("/api/model").body["images"]) == 8
    client.process.send_signal(signal.SIGINT)
    assert_clean_exit(client.process)


def test_withdrawn_decision_restores_the_original_label_and_class(
    start_review, classifier, model_path, train_directory, annotation_path, tmp_path
):
    """The reviewed model lacks the class, and is moved together with its list."""
    paths = list_png_files(train_directory)
    classifier.set_params(names={7: "red"}).fit(paths, [7] * 8 + [8] * 8 + [9] * 8).save(model_path)
    client = start_review(model_path, train_directory)
    client.post_labels(paths[:4], REJECT_LABEL)
    client.post_labels(paths[4:8], "9")
    assert client.run_refit() is None
    assert load_refitted_model(annotation_path).metadata.labels == [8, 9]
    client.stop()
    (tmp_path / "moved").mkdir()
    moved_list = tmp_path / "moved" / annotation_path.name
    moved_list.write_text("path,label\n")
    annotation_path.unlink()
    reviewed_path = shutil.move(tmp_path / "model-reviewed-1.safetensors", moved_list.parent)
    client = start_review(Path(reviewed_path), train_directory, output=moved_list)
    assert client("/api/decisions").body["unapplied"] == {"added": 0, "removed": 8}
    assert client.run_refit() is None
    refitted = load_refitted_model(moved_list, 2)
    assert read_training_labels(refitted) == read_training_labels(classifier.model_)
    assert (refitted.metadata.labels, refitted.metadata.class_names[0]) == ([7, 8, 9], "red")
    assert refitted.metadata.threshold == pytest.approx(classifier.threshold_)


def test_list_decides_for_a_model_that_utl_fit_trained_on_it(
    start_review, classifier, model_path, train_directory, review_directory, annotation_path
):
    paths = list_png_files(review_directory / "cyan")[:2]
    start_review(model_path, review_directory).post_labels(paths, REJECT_LABEL)
    classifier.fit([train_directory, annotation_path]).save(model_path)
    client = start_review(model_path, review_directory)
    assert client.post_labels(paths[:1], None).body["unapplied"] == {"added": 0, "removed": 1}
    assert client.run_refit() is None
    labels = read_training_labels(load_refitted_model(annotation_path))
    assert len(labels) == 25 and labels[hash_image(paths[1])] == REJECT_LABEL


def test_fit_rejects_a_list_whose_files_were_swapped(
    start_review, model_path, train_directory, review_directory, annotation_path
):
    paths = list_png_files(review_directory / "cyan")
    client = start_review(model_path, review_directory)
    client.post_labels(paths[:1], "hat")
    client.stop()
    swap_files(paths[0], paths[1])
    result = invoke_cli("fit", train_directory, annotation_path, "-o", model_path)
    assert_cli_error(result, f"line 2: {paths[0]}")
    start_review(model_path, review_directory)
    assert [record.image.name for record in read_manifest(annotation_path)] == [str(paths[1])]


def test_list_and_model_of_release_0_4_0_open(start_review, annotation_path, tmp_path):
    fixtures = PROJECT_ROOT / "tests/release/0.4.0"
    weights = tmp_path / "clip.safetensors"
    save_file(make_clip_state_dict(), weights, metadata={"architecture": "openai"})
    write_fit_inputs(tmp_path)
    shutil.copy(fixtures / "review.csv", annotation_path)
    model_path = fixtures / "models/utl+-reviewed-1.utl"
    client = start_review(
        model_path, tmp_path / "unlabelled", tmp_path / "images/train", backbone=str(weights)
    )
    state = client("/api/decisions").body
    assert list(state["labels"].values()) == ["apple", "bicycle", REJECT_LABEL, REJECT_LABEL]
    assert state["unapplied"] == {"added": 0, "removed": 0} and not state["warnings"]
    assert annotation_path.read_bytes() == (fixtures / "review.csv").read_bytes()
    response = client.post_labels([tmp_path / "unlabelled/zebra/20.ppm"], None)
    assert response.body["unapplied"] == {"added": 0, "removed": 1}
    assert [r.label for r in read_manifest(annotation_path)] == ["apple", "bicycle", REJECT_LABEL]
