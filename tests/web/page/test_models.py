"""Refits and thresholds, and what the page says of the difference between list and model."""

import threading

import pytest
from playwright.sync_api import expect

from tests.web.conftest import CLASSES, hash_image, load_refitted_model, read_training_labels
from tests.web.page.conftest import (
    expect_saved_count,
    find_tile,
    open_view,
    press_keys,
    run_refit,
)
from utl.web import review_session


def test_list_alone_decides_after_a_restart_on_the_reviewed_model(
    page, client, start_review, model_path, train_directory, review_directory, annotation_path
):
    paths = [review_directory / "cyan" / f"{index}.png" for index in range(8, 12)]
    keys = list(map(hash_image, paths))
    for key in keys:
        find_tile(page, key).click()
        press_keys(page, "x")
    run_refit(page, 1)
    client.stop()
    paths[0].unlink()
    reviewed_path = model_path.with_name("model-reviewed-1.safetensors")
    start_review(reviewed_path, review_directory, port=client.port)
    page.reload()
    open_view(page, "decided")
    for key, decision in zip(keys[1:], ["s", "Delete"], strict=False):
        find_tile(page, key).click()
        press_keys(page, decision)
    expect(page.locator("#unapplied")).to_have_text("2 withdrawn decisions are still in this model")
    run_refit(page, 2)
    expect(page.locator("#unapplied")).to_be_empty()
    labels = read_training_labels(load_refitted_model(annotation_path, 2))
    assert labels.keys() == {*map(hash_image, train_directory.rglob("*.png")), keys[3]}


def test_page_counts_the_decisions_that_the_model_lacks(
    page, client, start_review, model_path, review_directory, monkeypatch
):
    press_keys(page, "x", "x", "s")
    expect_saved_count(page, 3)
    open_view(page, "threshold")
    page.locator("#slider").press("Home")
    page.locator("#save").click()
    expect(page.locator("#file")).to_have_text("model-reviewed-1.safetensors")
    expect(page.locator("#unapplied")).to_have_text("2 decisions are not in this model")

    started = threading.Event()
    resumed = threading.Event()
    refit_model = review_session.refit_model

    def refit_after_pause(*arguments):
        started.set()
        assert resumed.wait(60)
        return refit_model(*arguments)

    monkeypatch.setattr(review_session, "refit_model", refit_after_pause)
    page.locator("#refit").dblclick()
    expect(page.locator("#refit")).to_have_text("Refitting…")
    assert started.wait(60)
    open_view(page, "all")
    press_keys(page, "x")
    expect_saved_count(page, 4)
    resumed.set()
    expect(page.locator("#file")).to_have_text("model-reviewed-2.safetensors")
    expect(page.locator("#unapplied")).to_have_text("1 decision is not in this model")
    expect(page.locator("#refit")).to_have_text("Refit")
    expect(page.locator("#banners > :visible")).to_have_count(0)

    client.stop()
    start_review(model_path, review_directory, port=client.port)
    expect(page.locator("#unapplied")).to_have_text("3 decisions are not in this model")
    expect(page.locator("#notes")).to_contain_text("model-reviewed-2.safetensors is newer")


def test_failed_refit_is_shown_in_every_view(page, train_directory):
    (train_directory / CLASSES[1] / "3.png").unlink()
    page.locator("#refit").click()
    for view in ("changed", "all", "threshold"):
        open_view(page, view)
        expect(page.locator("#failure")).to_contain_text("unknown/3.png")
        expect(page.locator("#failure")).to_be_visible()
    page.locator("#failure button").click()
    expect(page.locator("#failure")).to_be_hidden()


def test_threshold_option_and_a_typed_rate_can_be_saved(
    open_page, start_review, classifier, model_path, review_directory, annotation_path
):
    threshold = classifier.threshold_ + 0.25
    page = open_page(start_review(model_path, review_directory, threshold=threshold), "threshold")
    page.locator("#save").click()
    expect(page.locator("#file")).to_have_text("model-reviewed-1.safetensors")
    assert load_refitted_model(annotation_path).metadata.threshold == threshold

    expect(page.locator("#title")).to_have_text("Changed predictions")
    open_view(page, "threshold")
    expect(page.locator("#save")).to_be_disabled()
    page.get_by_label("Known images accepted").fill("82.5")
    page.locator("#save").press("Enter")
    expect(page.locator("#file")).to_have_text("model-reviewed-2.safetensors")
    assert load_refitted_model(annotation_path, 2).metadata.keep == pytest.approx(0.825)
