"""The review page, in Chromium."""

import errno
import os
import signal

from playwright.sync_api import expect

from tests.classifier.synthetic_images import run_predict, write_classes
from tests.conftest import PROJECT_ROOT
from tests.web.conftest import CLASSES, wait_until
from tests.web.page.conftest import expect_saved_count, expect_tiles, press_keys, read_labels
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL
from utl.images.file_discovery import list_images

MARKUP = "<img src=x onerror=alert(1)>"


def test_keyboard_workflow_with_refit_and_restart(
    open_page, start_command, model_path, review_directory, annotation_path
):
    cli_args = [
        "review",
        model_path,
        review_directory,
        "-o",
        annotation_path,
        "--no-browser",
        "--port",
    ]
    client = start_command(*cli_args, 0)
    page = open_page(client)
    expect(page.locator("#grid h3").first).to_contain_text("Suggested")
    expect(page.locator("aside h2")).to_have_text("(unknown)")
    expect(page.locator("aside figure img")).to_have_count(3)
    class_name = page.locator(".tile.cursor").get_attribute("title").split("/")[0]

    press_keys(page, "a", "n")
    expect(page.locator("#picker-title")).to_have_text("New class for 6 images")
    page.keyboard.type(MARKUP)
    press_keys(page, "Enter", "a", "x", "u", "u")
    expect_saved_count(page, 0)
    press_keys(page, "a", "n")
    page.keyboard.type(MARKUP)
    press_keys(page, "Enter", "x", "s", "r")
    expect_saved_count(page, 9)
    assert read_labels(annotation_path) == [
        *[MARKUP] * 6,
        REJECT_LABEL,
        UNLABELLED_LABEL,
        REJECT_LABEL,
    ]

    while not page.evaluate("document.activeElement.id === 'refit'"):
        press_keys(page, "Shift+Tab")
    press_keys(page, "Enter")
    expect(page.locator("#report h3")).to_contain_text("model-reviewed-1.safetensors")
    expect(page.locator(".tile", has_text=MARKUP).first).to_contain_text("was (unknown)")
    refitted_path = annotation_path.with_name("model-reviewed-1.safetensors")
    assert {
        row["nearest"] for row in run_predict(refitted_path, review_directory / class_name)
    } == {MARKUP}

    press_keys(page, "[")
    expect_tiles(page, 9)
    client.process.send_signal(signal.SIGTERM)
    assert client.process.wait(60) == 0
    expect(page.locator("#offline")).to_contain_text("utl review")
    start_command(*cli_args, client.port)
    expect(page.locator("#file")).to_have_text("model.safetensors")
    expect(page.locator("#offline")).to_be_hidden()
    page.reload()
    expect(expect_tiles(page, 9).last).to_contain_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0


def test_mouse_workflow_in_two_tabs(
    open_page, start_review, model_path, review_directory, annotation_path
):
    client = start_review(model_path, review_directory)
    page = open_page(client, "all")
    second_page = open_page(client, "all")
    page.bring_to_front()
    expect_tiles(page, 30).nth(1).click()
    expect_tiles(page, 30).nth(3).click(modifiers=["Shift"])
    expect_tiles(page, 30).nth(6).locator(".checkbox").click()
    expect(page.locator("#target")).to_contain_text("4 images selected")
    page.get_by_role("button", name="Other class").click()
    page.locator("#choices").get_by_text(CLASSES[2]).click()
    expect_saved_count(page, 4)

    second_page.bring_to_front()
    expect_tiles(second_page, 26).last.click()
    second_class = second_page.locator(".top button span").nth(1).inner_text()
    second_page.locator(".top button").nth(1).click()
    expect_saved_count(second_page, 5)
    assert read_labels(annotation_path) == [*[CLASSES[2]] * 4, second_class]
    second_page.get_by_role("button", name="Undo").click()
    expect_saved_count(second_page, 4)
    second_page.get_by_role("link", name="Unknown groups").click()
    group_size = second_page.locator("#grid section").first.locator(".tile").count()
    second_page.get_by_role("button", name="Reject all").first.click()
    expect_saved_count(second_page, 4 + group_size)
    page.bring_to_front()
    expect_tiles(page, 26 - group_size)


def test_arrow_keys_paginate_and_confirming_a_suspect_keeps_its_label(
    open_page, start_review, classifier, model_path, train_directory, annotation_path, tmp_path
):
    (train_directory / CLASSES[0] / "0.png").rename(train_directory / "unknown" / "odd.png")
    classifier.fit(train_directory).save(model_path)
    large_directory = write_classes(tmp_path / "many", CLASSES, first=8, count=22)
    page = open_page(start_review(model_path, large_directory, train_directory), "all")
    expect_tiles(page, 60)
    press_keys(page, *["ArrowDown"] * 25)
    expect(expect_tiles(page, 66).last).to_be_focused()
    press_keys(page, "Space", "Shift+ArrowLeft", "Shift+ArrowLeft")
    expect(page.locator("#target")).to_contain_text("3 images selected")
    press_keys(page, "Escape", "[")
    expect(page.locator("aside")).to_contain_text("Training label: unknown")
    press_keys(page, "r")
    expect_saved_count(page, 1)
    assert [(record.image.name, record.label) for record in read_manifest(annotation_path)] == [
        (str(train_directory / "unknown" / "odd.png"), "unknown")
    ]


def test_progress_is_shown_while_images_load(open_page, start_review, model_path, review_directory):
    client = start_review(model_path)
    client.session.status |= {"busy": "Encoding images", "done": 1200, "total": 4800}
    page = open_page(client)
    expect(page.locator("#loading")).to_contain_text("1,200 of 4,800")
    assert client("/api/model").status == 503
    client.session.load_images(list_images(review_directory))
    expect(page.locator("#title")).to_have_text("Unknown groups")


def test_failed_save_is_reported_and_rolled_back(page, annotation_path, monkeypatch):
    def fail_replace(source, destination):
        raise OSError(errno.ENOSPC, "No space left on device")

    key = page.locator(".tile.cursor").get_attribute("data-id")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_replace)
        press_keys(page, "x")
        expect(page.locator("#error")).to_contain_text(f"not saved. Cannot write {annotation_path}")
    expect(page.locator(".tile.cursor")).to_have_attribute("data-id", key)
    press_keys(page, "s")
    expect_saved_count(page, 1)
    assert read_labels(annotation_path) == [UNLABELLED_LABEL]


def test_threshold_slider_and_image_upload(
    open_page,
    start_review,
    classifier,
    model_path,
    train_directory,
    review_directory,
    annotation_path,
):
    classifier.fit(train_directory, reject=review_directory / "cyan").save(model_path)
    page = open_page(start_review(model_path, review_directory), "threshold")
    expect(page.locator("[name=kept]")).to_have_value("95.0")
    expect(page.locator("#rates")).to_contain_text("95% interval")
    page.locator("#slider").press("End")
    expect(page.locator("[name=kept]")).not_to_have_value("95.0")
    page.get_by_role("button", name="Save as a new model").click()
    expect(page.locator("#report h3")).to_contain_text("model-reviewed-1")
    expect(page.locator(".tile").first).to_contain_text("(unknown)")

    def drop_file(content):
        script = """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "<b>dropped"));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }"""
        page.evaluate(script, list(content))

    drop_file(b"text")
    expect(page.locator("#error")).to_contain_text("<b>dropped: ")
    drop_file((PROJECT_ROOT / "tests/images/rotated.heic").read_bytes())
    expect(page.locator("aside")).to_contain_text("<b>dropped")
    wait_until(lambda: page.locator(".preview img").evaluate("image => image.naturalWidth"))
    press_keys(page, "x")
    assert not annotation_path.exists()
