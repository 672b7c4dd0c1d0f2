"""A box is a sample of its own, on the page, in the list and in a refit."""

import io
import shutil

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.classifier.synthetic_images import make_class_array
from tests.conftest import invoke_cli
from tests.web.conftest import CLASSES, load_refitted_model, read_training_labels
from tests.web.page.conftest import (
    enter_class,
    expect_saved_count,
    expect_tiles,
    find_tile,
    open_view,
    press_keys,
    request_refresh,
    run_refit,
)
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL


def test_boxes_of_one_frame_are_decided_separately(
    open_page, start_review, model_path, annotation_path, tmp_path
):
    frame = Image.new("RGB", (200, 100), "gray")
    for label, left in ((3, 10), (4, 120)):  # yellow and cyan
        frame.paste(Image.fromarray(make_class_array(label, 0)).resize((40, 40)), (left, 30))
    frame.save(tmp_path / "frame.png")
    manifest_path = tmp_path / "boxes.csv"
    manifest_path.write_text(
        "path,xmin,ymin,xmax,ymax\nframe.png,10,30,50,70\nframe.png,120,30,160,70\n"
    )
    keys = [record.image.key for record in read_manifest(manifest_path, require_labels=False)]
    client = start_review(model_path, manifest_path)
    crop = np.asarray(Image.open(io.BytesIO(client(f"/api/images/{keys[0]}").body)))
    assert crop.shape == (40, 40, 3) and crop[..., 2].mean() < 60 < 180 < crop[..., 0].mean()

    page = open_page(client, "all")
    find_tile(page, keys[0]).click()
    expect(page.locator("aside")).to_contain_text("frame.png [10,30,50,70]")
    expect(page.get_by_alt_text("The box in its frame")).to_have_js_property("naturalWidth", 200)
    enter_class(page, "yellow")
    press_keys(page, "x")
    expect_saved_count(page, 2)
    (tmp_path / "frame.png").rename(tmp_path / "renamed.png")
    request_refresh(page)
    open_view(page, "decided")
    expect(expect_tiles(page, 2).last).to_have_attribute(
        "title", f"{tmp_path.name}/renamed.png [10,30,50,70]"
    )
    labels = {record.image.key: record.label for record in read_manifest(annotation_path)}
    assert labels == {keys[0]: "yellow", keys[1]: REJECT_LABEL}
    run_refit(page, 1)
    assert labels.items() <= read_training_labels(load_refitted_model(annotation_path)).items()


def test_crop_of_the_model_is_not_written_to_the_list(
    start_review, weights_file, train_directory, annotation_path, tmp_path
):
    model_path = tmp_path / "model.safetensors"
    options = ["--method", "prototypes", "--backbone", weights_file, "--crop", "2,2,20,20"]
    assert invoke_cli("fit", train_directory, "-o", model_path, *options).exit_code == 0
    copy_path = tmp_path / "copy.png"
    shutil.copy(train_directory / CLASSES[0] / "0.png", copy_path)
    client = start_review(model_path, copy_path)
    (key,) = client("/api/model").body["images"]
    client("/api/decisions", {key: {"label": CLASSES[1]}})
    assert [record.image.box for record in read_manifest(annotation_path)] == [None, None]
    client.stop()
    client = start_review(model_path, copy_path)
    assert client("/api/decisions").body["labels"] == {key: CLASSES[1]}
    assert client.run_refit() is None
    labels = read_training_labels(load_refitted_model(annotation_path))
    assert len(labels) == 24 and labels[key] == CLASSES[1]
