import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.classifier.synthetic_images import make_smooth_image, run_evaluate, run_predict
from tests.conftest import assert_cli_error, find_single_file, invoke_cli, read_all_results
from utl import OpenSetClassifier
from utl.data.benchmarks import get_benchmark

LABELS = ["red", "green", "blue", "yellow"]
BOXES = [(10 + 130 * column, 20, 130 + 130 * column, 140) for column in range(4)]


def write_frames(directory, indices, class_count=3):
    """Write frames with one object per class, their crops, and the manifest `boxes.csv`."""
    rows = [["path", "label", "xmin", "ymin", "xmax", "ymax"]]
    for index in indices:
        frame = Image.new("RGB", (540, 200), "gray")
        for label, (name, box) in enumerate(zip(LABELS[:class_count], BOXES, strict=False)):
            crop = make_smooth_image(label, index)
            frame.paste(crop, box[:2])
            (directory / "crops" / name).mkdir(parents=True, exist_ok=True)
            crop.save(directory / "crops" / name / f"{index}.png")
            rows.append([f"{index}.png", name, *box])
        frame.save(directory / f"{index}.png")
    with (directory / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "boxes.csv"


@pytest.fixture
def train_manifest(tmp_path):
    return write_frames(tmp_path / "train", range(8))


@pytest.fixture
def test_manifest(tmp_path):
    return write_frames(tmp_path / "test", range(20, 23), class_count=4)


def test_boxes_give_the_results_of_their_crops(fit, model, train_manifest, test_manifest, tmp_path):
    assert fit("--method", "prototypes", directory=train_manifest).exit_code == 0
    crops = test_manifest.parent / "crops"
    crop_paths = [crops / name / f"{index}.png" for index in range(20, 23) for name in LABELS]
    rows = run_predict(model, test_manifest)
    assert [tuple(row["box"]) for row in rows] == BOXES * 3
    for row, expected in zip(rows, run_predict(model, *crop_paths), strict=True):
        assert row["score"] == pytest.approx(expected["score"], abs=1e-4)
        assert row["label"] == expected["label"]
    output = invoke_cli("predict", model, test_manifest, "--format", "csv").stdout
    assert next(csv.DictReader(io.StringIO(output)))["xmax"] == "130"
    assert run_evaluate(model, test_manifest)["oscr"] == run_evaluate(model, crops)["oscr"] == 100

    for _ in range(2):  # the second run copies nothing
        invoke_cli("predict", model, test_manifest, "--sort-into", tmp_path / "sorted")
    assert len(list((tmp_path / "sorted").rglob("*.png"))) == 12
    with Image.open(find_single_file(tmp_path / "sorted", "20_10_20_130_140.png")) as sorted_crop:
        assert sorted_crop.tobytes() == make_smooth_image(0, 20).tobytes()


def test_boxes_of_one_frame_are_one_group(classifier, train_manifest):
    index = classifier("prototypes").fit(train_manifest).model_.training_index
    pairs = set(zip(index.paths, index.user_groups.tolist(), strict=True))
    assert len(index.paths) == 24
    assert len(pairs) == len({group for _, group in pairs}) == 8


def test_estimator_takes_pairs_of_image_and_box(classifier, train_manifest, test_manifest):
    frames = [train_manifest.parent / f"{index}.png" for index in range(8)]
    pairs = [(frame, box) for frame in frames for box in BOXES[:3]]
    estimator = classifier("prototypes").fit(pairs, LABELS[:3] * 8)
    expected = classifier("prototypes").fit(train_manifest).score_samples(test_manifest)
    array = np.asarray(Image.open(test_manifest.parent / "20.png"))
    scores = estimator.score_samples([(array, np.array(box)) for box in BOXES])
    assert scores == pytest.approx(expected[:4], abs=1e-3)
    assert estimator.predict_nearest((array, BOXES[1])).tolist() == ["green"]
    with pytest.raises(ValueError, match=r"Sample 1.*600,0,700,9"):
        estimator.predict([array, (array, (600, 0, 700, 9))])


@pytest.fixture
def camera_frames(tmp_path):
    """Class directories of frames with the object in BOXES[1], beside a random other one."""
    for label, name in enumerate(LABELS[:3]):
        (tmp_path / "camera" / name).mkdir(parents=True)
        for index in range(6):
            frame = make_smooth_image(index % 5, 50 + index).resize((540, 200))
            frame.paste(make_smooth_image(label, index), BOXES[1][:2])
            frame.save(tmp_path / "camera" / name / f"{index}.png")
    return tmp_path / "camera"


def test_model_applies_its_crop(fit, model, camera_frames, test_manifest, tmp_path):
    crop = ",".join(map(str, BOXES[1]))
    assert fit("--method", "prototypes", "--crop", crop, directory=camera_frames).exit_code == 0
    (row,) = run_predict(model, test_manifest.parent / "20.png")
    assert (row["nearest"], row["box"]) == ("green", list(BOXES[1]))
    box_rows = run_predict(model, test_manifest)  # a sample's own box takes precedence
    assert [box_row["nearest"] for box_row in box_rows[:3]] == LABELS[:3]
    assert box_rows[1]["score"] == pytest.approx(row["score"], abs=1e-4)
    assert OpenSetClassifier.load(model).crop == BOXES[1]
    Image.new("RGB", (50, 50)).save(tmp_path / "small.png")
    assert_cli_error(invoke_cli("predict", model, tmp_path / "small.png"), "small.png", crop)


def test_onnx_export_applies_the_crop(classifier, camera_frames, test_manifest, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    estimator = classifier("prototypes", crop=BOXES[1]).fit(camera_frames)
    estimator.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    frame = np.asarray(Image.open(test_manifest.parent / "20.png"))
    (score,) = session.run(["score"], {"image": frame})
    assert score == pytest.approx(estimator.score_samples([frame])[0], abs=0.05)
    assert json.loads(session.get_modelmeta().custom_metadata_map["crop"]) == list(BOXES[1])


def test_report_shows_the_frame(fit, model, train_manifest, tmp_path):
    text = train_manifest.read_text().replace("3.png,green", "3.png,red")
    train_manifest.write_text(text)
    report = tmp_path / "report.html"
    result = fit("--method", "prototypes", "--report", report, directory=train_manifest)
    assert "3.png [140,20,260,140]" in result.stdout
    assert "box in its frame" in report.read_text()


def test_bench_holds_out_whole_frames(run_bench, tmp_path):
    manifest = write_frames(tmp_path / "frames", range(10), class_count=4)
    dataset = get_benchmark(str(manifest)).read_dataset("")
    train_frames, test_frames = (
        {image.name for images in subset.values() for image in images}
        for subset in (dataset.train, dataset.test)
    )
    assert (len(train_frames), len(test_frames), train_frames & test_frames) == (8, 2, set())
    assert run_bench("--method", "prototypes", dataset=manifest).exit_code == 0
    assert read_all_results(tmp_path / "output")[0]["accuracy"] == 100
