"""Layouts and files that must not be misread as a source or an image."""

import io
import json
import os
import zipfile
from collections import Counter

import pytest

from tests.classifier.synthetic_images import run_evaluate, write_classes
from tests.conftest import assert_cli_error, invoke_cli
from utl.classifier.inputs.training_inputs import TrainingInputs, read_source
from utl.common.errors import UTLError
from utl.data.image_folder import ImageFolderReader
from utl.images import decoding
from utl.images.image_ref import ImageRef

NAMES = ["blue", "green", "red"]


def count_labels(*sources, **options):
    inputs = TrainingInputs.from_paths(sources, **options)
    return Counter(inputs.classes.directories[i] for i in inputs.samples.labels.tolist() if i >= 0)


def write_export(directory, file_name, first=0):
    """Write 4 images of each class directly into `directory`, and their labels to `file_name`."""
    rows = []
    for path in sorted(write_classes(directory, NAMES, first, 4).glob("*/*.png")):
        rows.append((path.rename(directory / f"{len(rows)}.png").name, path.parent.name))
    for name in NAMES:
        (directory / name).rmdir()
    if file_name.endswith(".jsonl"):
        lines = [json.dumps({"file_name": path, "label": label}) for path, label in rows]
    elif file_name == "_classes.csv":
        lines = ["filename, blue, green, red"]
        lines += [", ".join([path, *(str(int(x == label)) for x in NAMES)]) for path, label in rows]
    else:
        lines = ["file_name,label", *map(",".join, rows)]
    (directory / file_name).write_text("\n".join(lines))
    return directory / file_name


@pytest.mark.parametrize("wrapper", ["images", "export/images"])
def test_directory_around_the_classes_is_never_one_class(tmp_path, wrapper):
    source = tmp_path / "unzipped"
    root = write_classes(source / wrapper, NAMES, count=2)
    (source / "__MACOSX").mkdir()
    with pytest.raises(UTLError, match=f"pass {root}\\."):
        read_source(source)
    other_source = write_classes(tmp_path / "other", ["a", "b"], count=2)
    write_classes(source, ["rejects"], count=2)
    with pytest.raises(UTLError, match=f"pass {root}\\."):
        count_labels(other_source, source, reject_paths=[source / "rejects"])


def test_one_class_is_read_if_it_is_flat_or_another_source_confirms_it(tmp_path):
    assert count_labels(write_classes(tmp_path / "one", ["red"], count=2)) == {"red": 2}
    write_classes(tmp_path / "more" / "red", ["monday", "tuesday"], count=2)
    assert count_labels(tmp_path / "one", tmp_path / "more") == {"red": 6}


@pytest.mark.parametrize("file_name", ["metadata.csv", "metadata.jsonl", "_classes.csv"])
def test_labels_beside_the_images_are_read(tmp_path, file_name):
    file = write_export(tmp_path / "train", file_name)
    for source in (tmp_path, file.parent, file):
        assert count_labels(source) == dict.fromkeys(NAMES, 4)
    assert ImageFolderReader(tmp_path).classes == NAMES
    write_export(tmp_path / "test", file_name, first=4)
    dataset = ImageFolderReader(tmp_path)(tmp_path)
    assert {name: len(images) for name, images in dataset.train.items()} == dict.fromkeys(NAMES, 4)
    assert all("test" in os.path.basename(os.path.dirname(x.name)) for x in dataset.test["red"])


def test_evaluate_reads_metadata_like_fit(fit, model, tmp_path):
    write_export(tmp_path / "a" / "train", "metadata.csv")
    file = write_export(tmp_path / "b" / "test", "metadata.csv", first=4)
    assert fit("--method", "prototypes", directory=tmp_path / "a").exit_code == 0
    assert run_evaluate(model, tmp_path / "b") == run_evaluate(model, file)


def test_metadata_replaces_directories_only_if_it_labels_them_differently(tmp_path):
    write_classes(tmp_path, ["cat", "dog"], count=2)
    paths = ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"]
    for column, values, expected_labels in [
        ("text", "abcd", ["cat", "dog"]),
        ("label", "0011", ["cat", "dog"]),
        ("label", "abab", ["a", "b"]),
    ]:
        rows = [("file_name", column), *zip(paths, values, strict=True)]
        (tmp_path / "metadata.csv").write_text("\n".join(map(",".join, rows)))
        assert count_labels(tmp_path) == dict.fromkeys(expected_labels, 2)
    (tmp_path / "metadata.csv").write_text("file_name,label\n0.png,a\n1.png,b")  # no such paths
    assert count_labels(tmp_path) == {"cat": 2, "dog": 2}


def test_generic_directory_with_another_label_file_is_never_one_class(tmp_path):
    file = write_export(tmp_path / "images", "labels.csv")
    with pytest.raises(UTLError, match=str(file)):
        count_labels(tmp_path)
    file = file.rename(tmp_path / "train.csv")
    with pytest.raises(UTLError, match=str(file)):
        count_labels(tmp_path)


@pytest.mark.parametrize("flags", ["1, 1, 0", "0, 0, 0", "0, 0.5, 0"])
def test_one_hot_row_needs_exactly_one_class(tmp_path, flags):
    file = write_export(tmp_path, "_classes.csv")
    file.write_text(f"{file.read_text()}\n0.png, {flags}")
    with pytest.raises(UTLError, match="line 14"):
        count_labels(tmp_path)


def test_source_inside_the_pool_keeps_its_labels(tmp_path):
    first = write_classes(tmp_path / "first", NAMES, count=2)
    second = write_classes(tmp_path / "new" / "sorted", ["iris"], count=2)
    write_classes(tmp_path / "new", ["loose"], first=2, count=2)
    expected = dict.fromkeys([*NAMES, "iris"], 2)
    for directory in (tmp_path / "new", second):
        assert count_labels(first, second, pool_paths=[directory]) == expected
        with pytest.raises(UTLError, match=f"--reject {directory} .*{second}"):
            count_labels(first, second, reject_paths=[directory])
    assert count_labels(first, pool_paths=[first / "red"]) == {"blue": 2, "green": 2}


def encode_zip(member_name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member_name, "content")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (encode_zip("red/1.png"), "ZIP"),
        (encode_zip("[Content_Types].xml"), "spreadsheet"),
        (b"%PDF-1.7\n", "PDF"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42", "video"),
        (b"RIFF\n\0\0\0AVI LIST", "video"),
    ],
    ids=["zip", "xlsx", "pdf", "mp4", "avi"],
)
def test_error_names_a_foreign_format_and_the_supported_ones(tmp_path, content, description):
    (file := tmp_path / "file").write_bytes(content)
    with pytest.raises(UTLError, match=f"{description}.*subdirectory.*CSV"):
        read_source(file)
    for image in (ImageRef(str(file)), ImageRef("upload", data=content)):
        with pytest.raises(UTLError, match=f"{description}.*JPEG, PNG"):
            image.open()


def test_model_or_image_as_a_source_is_named(fit, model, train_directory):
    assert fit("--method", "prototypes").exit_code == 0
    assert_cli_error(invoke_cli("evaluate", model, model), "classifier model", "CSV")
    assert_cli_error(fit(directory=next(train_directory.glob("*/0.png"))), "is an image", "CSV")


def test_image_is_not_skipped_as_broken_when_memory_is_short(fit, monkeypatch, tmp_path):
    monkeypatch.setenv("UTL_CACHE", str(tmp_path / "empty_cache"))
    monkeypatch.setattr(decoding, "to_upright_rgb", lambda *_: bytearray(2**60))
    assert_cli_error(fit("--method", "prototypes", "--skip-broken"), "Out of memory", ".png")
