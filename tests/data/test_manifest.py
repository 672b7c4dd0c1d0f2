import json

import pytest
from PIL import Image

from utl.common.errors import UTLError
from utl.data.manifest import read_manifest

BOX_HEADER = "path,label,xmin,ymin,xmax,ymax\n"
EXPECTED = [("cat", (20, 10, 60, 30)), ("no", (150, 50, 200, 100))]


@pytest.fixture
def root(tmp_path):
    for subset in ("train", "val"):
        (tmp_path / "images" / subset).mkdir(parents=True)
        (tmp_path / "labels" / subset).mkdir(parents=True)
        for name in ("a b", "empty"):
            Image.new("RGB", (200, 100)).save(tmp_path / "images" / subset / f"{name}.jpg")
    return tmp_path


def read_text(path, text, **options):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return [(record.label, record.image.box) for record in read_manifest(path, **options)]


def make_coco(file_name, size=(200, 100)):
    return {
        "images": [{"id": 7, "file_name": file_name, "width": size[0], "height": size[1]}],
        "categories": [{"id": 9, "name": "no"}, {"id": 3, "name": "cat"}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 3, "bbox": [20.2, 10, 39.9, 20], "iscrowd": 0},
            {"id": 2, "image_id": 7, "category_id": 3, "bbox": [0, 0, 99, 99], "iscrowd": 1},
            {"id": 3, "image_id": 7, "category_id": 9, "bbox": [150, 50, 60, 50]},
        ],
    }


def test_csv_boxes_are_optional_and_clipped(root):
    rows = ["cat,20,10,60,30", "no,150,50,230,100.0", "dog,,,,"]
    text = BOX_HEADER + "".join(f"images/train/a b.jpg,{row}\n" for row in rows)
    assert read_text(root / "list.csv", text) == [*EXPECTED, ("dog", None)]


@pytest.mark.parametrize("cells", ["5,5,5,20", "200,0,250,20", "1,2,,4"])
def test_invalid_box_names_its_line(root, cells):
    text = f"{BOX_HEADER}images/train/a b.jpg,cat,0,0,9,9\nimages/train/a b.jpg,cat,{cells}\n"
    with pytest.raises(UTLError, match=f"line 3.*{cells}"):
        read_text(root / "list.csv", text)


@pytest.mark.parametrize("columns", ["xmin,ymin,xmax,other", "x,y,width,height"])
def test_other_box_columns_are_not_ignored(root, columns):
    with pytest.raises(UTLError, match="ymax"):
        read_text(root / "list.csv", f"path,label,{columns}\nimages/train/a b.jpg,cat,0,0,9,9\n")


@pytest.mark.parametrize(
    ("path", "file_name"),
    [("coco.json", "images/train/a b.jpg"), ("annotations/instances_train.json", "a b.jpg")],
)
def test_coco(root, path, file_name):
    assert read_text(root / path, make_coco(file_name)) == EXPECTED


def test_coco_size_must_match_the_upright_image(root):
    with pytest.raises(UTLError, match=r"annotation 1.*\(100, 200\)"):
        read_text(root / "coco.json", make_coco("images/train/a b.jpg", (100, 200)))


@pytest.mark.parametrize("names", ["[cat, no]", "{1: no, 0: cat}"])
@pytest.mark.parametrize("entry", ["images/train", "../images/train", "[train.txt]"])
def test_yolo(root, names, entry):
    (root / "train.txt").write_text("./images/train/a b.jpg\n./images/train/empty.jpg\n")
    (root / "labels/train/a b.txt").write_text("0 0.2 0.2 0.2 0.2\r\n1 0.75 0.5 1 0.5 0.9 1\n\n")
    (root / "labels/val/a b.txt").write_text("1 0.5 0.5 1 1\n")
    text = f"path: elsewhere\ntrain: {entry}\nval: images/val\ntest:\nnames: {names}\n"
    assert read_text(root / "data.yaml", text, subset="train") == EXPECTED
    assert read_text(root / "data.yaml", text) == [("no", (0, 0, 200, 100))]


@pytest.mark.parametrize(
    "line", ["2 0.5 0.5 0.1 0.1", "0 20 10 60 30", "0 0.5 0.5 0.1", "0 .5 .5 0 1"]
)
def test_invalid_yolo_line_is_named(root, line):
    (root / "labels/val/a b.txt").write_text(f"0 0.5 0.5 1 1\n{line}\n")
    with pytest.raises(UTLError, match=r"line 2 of .*a b\.txt"):
        read_text(root / "data.yaml", "val: images/val\nnames: [cat, dog]\n")


def test_megadetector_uses_the_recommended_threshold(root):
    detections = [
        {"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.2, 0.2]},
        {"category": "1", "conf": 0.7, "bbox": [0, 0, 1, 1]},
        {"category": "2", "conf": 0.8, "bbox": [0.5, 0.5, 0.0005, 0.2]},
    ]
    content = {
        "info": {"detector_metadata": {"typical_detection_threshold": 0.8}},
        "detection_categories": {"1": "animal"},
        "images": [
            {"file": "images\\train\\a b.jpg", "detections": detections},
            {"file": "images/train/empty.jpg", "detections": []},
            {"file": "broken.jpg", "failure": "Failure image access", "detections": None},
        ],
    }
    expected = [("", (20, 10, 60, 30)), ("", (100, 50, 101, 70))]
    assert read_text(root / "md.json", content, require_labels=False) == expected
    assert read_text(root / "none.json", content | {"images": []}, require_labels=False) == []
    with pytest.raises(UTLError, match="utl predict"):
        read_manifest(root / "md.json")


@pytest.mark.parametrize("header", ["", "path\n"])
def test_list_of_only_paths(root, header):
    text = f"{header}images/train/a b.jpg\nimages/val/a b.jpg\nimages/val/empty.jpg\n"
    assert read_text(root / "list.csv", text, require_labels=False) == [("", None)] * 3


def test_conflicting_labels_are_named_with_their_lines(root):
    text = "path,label\n" + "".join(f"images/val/empty.jpg,{x}\n" for x in ("cat", "cat", "dog"))
    with pytest.raises(UTLError, match=r"'cat' in line 2.*'dog' in line 4"):
        read_text(root / "list.csv", text)


@pytest.mark.parametrize("cell", ['"{""choices"": [""cat"", ""blurred""]}"', "\"['cat', 'dog']\""])
def test_multiple_choice_is_not_a_class(root, cell):
    with pytest.raises(UTLError, match="line 2"):
        read_text(root / "list.csv", f"path,label\nimages/val/empty.jpg,{cell}\n")
