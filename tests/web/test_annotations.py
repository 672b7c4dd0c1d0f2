"""Reading and updating the annotation file."""

import csv
import errno
import io
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.web.conftest import hash_image, swap_files
from utl.common.errors import UTLError
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL
from utl.images.image_ref import ImageRef
from utl.web.annotation_table import Annotation
from utl.web.annotations import AnnotationFile


@pytest.fixture
def create_image(tmp_path):
    """Return a function that writes an image with distinct content, and returns its path."""
    paths = []

    def write_image(name):
        paths.append(tmp_path / name)
        paths[-1].parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), len(paths)).save(paths[-1], "PNG")
        return paths[-1]

    return write_image


def write_labels(annotations, labels):
    """Write `labels` by path. None withdraws a decision."""
    with annotations.lock_and_refresh():
        annotations.files.update_paths(map(str, labels))
        annotations.write_annotations(
            {
                ImageRef(str(path)): label and Annotation(label, True)
                for path, label in labels.items()
            }
        )


def read_labels(annotations):
    with annotations.lock_and_refresh(force_scan=True):
        return annotations.get_labels()


def read_cells(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_paths_and_labels_round_trip_and_formulas_are_escaped(annotation_path, create_image):
    names = ["=1+1.png", " a.png", "~b.png", "'=c.png", 'd,";e.png', "é 鳥.png", "-1", "x\\y.png"]
    texts = ["=A1", "@x", "+1", "-a", "a, b", "鳥", "-1", "7"]
    labels = dict(zip(map(create_image, names), texts, strict=True))
    write_labels(AnnotationFile(annotation_path), labels)
    records = read_manifest(annotation_path)
    assert [(record.label, record.is_picked) for record in records] == [(t, True) for t in texts]
    expected = {hash_image(path): label for path, label in labels.items()}
    assert read_labels(AnnotationFile(annotation_path)) == expected
    cells = [cell for row in read_cells(annotation_path) for cell in row]
    assert [cell for cell in cells if cell[0] in "=+-@"] == ["-1"]


def test_relative_paths_survive_moving_the_directory(tmp_path, create_image):
    labels = {create_image("a/1.png"): "hat", create_image("2.png"): "cap"}
    write_labels(AnnotationFile(tmp_path / "a" / "l.csv"), labels)
    shutil.move(tmp_path / "a", tmp_path / "b")
    paths = [record.image.name for record in read_manifest(tmp_path / "b" / "l.csv")]
    assert paths == [str(tmp_path / "b" / "1.png"), str(tmp_path / "2.png")]


def test_spreadsheet_rows_and_columns_are_preserved(annotation_path, create_image):
    first, second, third = map(create_image, ["in/1.png", "in/2.png", "in/3.png"])
    annotation_path.write_bytes(
        "\ufeffMy images;;\r\nNote;File;Class;\r\n"
        '"two\nlines";in\\1.png;hat\r\n;;\r\n-3.50;gone.png;café\r\nlater;in/2.png;'.encode()
    )
    annotations = AnnotationFile(annotation_path)
    write_labels(annotations, {first: "cap", second: REJECT_LABEL, third: UNLABELLED_LABEL})
    assert [row[:4] for row in read_cells(annotation_path, ";")] == [
        ["My images", "", ""],
        ["Note", "File", "Class", "picked for review"],
        ["two\nlines", "in\\1.png", "cap", "yes"],
        ["", "", ""],
        ["-3.50", "gone.png", "café"],
        ["later", "in/2.png", REJECT_LABEL, "yes"],
        ["", "in/3.png", UNLABELLED_LABEL, "yes"],
    ]
    assert annotation_path.read_bytes().startswith("\ufeffMy images;;\r\n".encode())
    write_labels(annotations, {second: None, third: None})
    assert read_cells(annotation_path, ";")[-1][:4] == ["later", "in/2.png", UNLABELLED_LABEL, ""]
    assert read_labels(annotations) == {hash_image(first): "cap"}


@pytest.mark.parametrize("seed", range(12))
def test_edit_preserves_all_other_bytes_in_any_dialect(annotation_path, create_image, seed):
    rng = random.Random(seed)
    buffer = io.StringIO()
    writer = csv.writer(
        buffer,
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerow(["note", "path", "label", "picked for review", "content hash"])
    for index in range(4):
        note = "".join(rng.choices(["- a", '"', "\n", " ", "=", "'", "é", ",", ";"], k=5))
        writer.writerow([note, f"absent{index}.png", "hat", "", ""])
    content = buffer.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))
    annotation_path.write_bytes(content)
    image_path = create_image("new.png")
    write_labels(AnnotationFile(annotation_path), {image_path: 'a; "b", c'})
    assert annotation_path.read_bytes().startswith(content)
    annotations = AnnotationFile(annotation_path)
    assert read_labels(annotations) == {hash_image(image_path): 'a; "b", c'}
    write_labels(annotations, {image_path: None})
    assert annotation_path.read_bytes() == content


def test_edited_path_overrides_the_content_hash(annotation_path, create_image):
    """A user copies a row, and changes its path and label."""
    first, second = map(create_image, ["1.png", "2.png"])
    annotations = AnnotationFile(annotation_path)
    write_labels(annotations, {first: "hat"})
    content = annotation_path.read_text()
    annotation_path.write_text(content + content.splitlines()[1].replace("1.png,hat", "2.png,cap"))
    assert read_labels(annotations) == {hash_image(first): "hat", hash_image(second): "cap"}


def test_row_without_a_hash_follows_its_content_once_read(annotation_path, create_image):
    first, second = map(create_image, ["1.png", "2.png"])
    annotation_path.write_text("path,label\n1.png,hat\n")
    annotations = AnnotationFile(annotation_path)
    labels = read_labels(annotations)
    swap_files(first, second)
    assert read_labels(annotations) == labels == {hash_image(second): "hat"}
    assert read_cells(annotation_path)[1][:2] == ["2.png", "hat"]


def test_loss_is_detected_after_a_restart(annotation_path, create_image):
    paths = [create_image(f"{index}.png") for index in range(4)]
    annotations = AnnotationFile(annotation_path)
    write_labels(annotations, dict.fromkeys(paths[:3], "hat"))
    opened_content = annotation_path.read_text()
    write_labels(annotations, dict(zip(paths, ["cap", "cap", None, "cap"], strict=True)))
    annotation_path.write_text(opened_content.replace("0.png,hat", "0.png,boot"))
    restarted = AnnotationFile(annotation_path)
    with restarted.lock_and_refresh():
        expected = dict(zip(map(hash_image, paths[1:]), ["cap", None, "cap"], strict=True))
        assert restarted.find_lost_labels() == expected


def test_new_rows_use_the_base_directory_of_existing_rows(tmp_path, create_image, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_image("1.png")
    image_path = create_image("lists/2.png")
    (tmp_path / "lists/l.csv").write_text("path,label\n1.png,hat\n")
    write_labels(AnnotationFile(tmp_path / "lists/l.csv"), {image_path: "cap"})
    assert len(read_manifest(tmp_path / "lists/l.csv")) == 2


def test_concurrent_writers_lose_no_rows(annotation_path, create_image):
    writers = [AnnotationFile(annotation_path), AnnotationFile(annotation_path)]
    paths = [create_image(f"{index}.png") for index in range(40)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(write_labels, writers * 20, [{path: "hat"} for path in paths]))
    assert len(read_manifest(annotation_path)) == 40
    write_labels(writers[0], {paths[0]: None})
    with writers[1].lock_and_refresh():
        assert len(writers[1].get_labels()) == 39 and not writers[1].find_lost_labels()


@pytest.mark.parametrize(
    "content",
    [b"My diary\n", b"\x89PNG\xff", b'path,label\n"1.png,hat\n', b"path label\n1.png hat\n"],
)
def test_invalid_file_is_never_overwritten(annotation_path, create_image, content):
    annotations = AnnotationFile(annotation_path)
    annotation_path.write_bytes(content)
    with pytest.raises(UTLError, match=r"labels\.csv"):
        AnnotationFile(annotation_path)
    with pytest.raises(UTLError, match=r"labels\.csv"):
        write_labels(annotations, {create_image("1.png"): "a"})
    assert annotation_path.read_bytes() == content


def test_failed_write_changes_no_state(annotation_path, create_image, monkeypatch):
    def fail_replace(source, destination):
        raise OSError(errno.ENOSPC, "No space left on device")

    annotations = AnnotationFile(annotation_path)
    monkeypatch.setattr(os, "replace", fail_replace)
    with pytest.raises(UTLError):
        write_labels(annotations, {create_image("1.png"): "hat"})
    assert not read_labels(annotations) and not annotations.find_lost_labels()
