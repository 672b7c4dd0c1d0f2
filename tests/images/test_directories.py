import os
from pathlib import Path

import pytest

from tests.synthetic_datasets import make_noise, save_image
from utl.common.errors import UTLError
from utl.images.class_directories import read_classes
from utl.images.file_discovery import list_directory


def write_images(directory, *relative_paths):
    for relative_path in relative_paths:
        save_image(directory / relative_path / "a.png", make_noise(0, size=4))
    return directory


def test_images_are_detected_by_content_and_other_files_are_listed(tmp_path):
    for name, image_format in {
        "b.JPE": "JPEG",
        "frame_0001": "JPEG",
        "c.v2": "PNG",
        "d.NEF": "TIFF",
    }.items():
        save_image(tmp_path / name, make_noise(0), image_format)
    for name in ("broken.jpg", "notes.txt", "Thumbs.db", "._b.jpg"):
        (tmp_path / name).write_text("BMW notes")
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "loop").symlink_to("loop")
    images, non_image_paths = list_directory(write_images(tmp_path, "#recycle", "@eaDir"))
    assert [Path(image.name).name for image in images] == [
        "b.JPE",
        "broken.jpg",
        "c.v2",
        "frame_0001",
    ]
    assert [Path(path).name for path in non_image_paths] == [
        "d.NEF",
        "loop",
        "notes.txt",
        "pipe.jpg",
    ]


@pytest.mark.parametrize(
    "relative_paths",
    [
        ["train/cat", "valid/cat", "test/cat"],
        ["Train", "Test"],
        ["training_set/cat", "test_set/cat", "figures"],
        ["train2017/cat", "val2017"],
        ["train/cat", "train/dog"],
    ],
)
def test_dataset_root_raises_and_names_the_train_directory(tmp_path, relative_paths):
    with pytest.raises(UTLError) as error:
        read_classes(write_images(tmp_path, *relative_paths))
    assert f"{tmp_path / relative_paths[0].split('/')[0]} " in str(error.value)


@pytest.mark.parametrize(
    "relative_paths", [["car", "train/steam"], ["invalid", "valid"], ["test_tube", "train station"]]
)
def test_class_may_have_the_name_of_a_subset(tmp_path, relative_paths):
    assert list(read_classes(write_images(tmp_path, *relative_paths))) == [
        path.split("/")[0] for path in relative_paths
    ]


def test_system_and_unlabelled_directories_are_skipped_with_a_warning(tmp_path, caplog):
    skipped = ["no_label", "Unlabeled", "#recycle", "@Recycle", "lost+found", "$Recycle.Bin"]
    (write_images(tmp_path, "cat", "dog", "", *skipped) / "cat" / "notes.txt").touch()
    assert list(read_classes(tmp_path)) == ["cat", "dog"]
    for name in (*skipped, "notes.txt", str(tmp_path / "a.png")):
        assert name in caplog.text
