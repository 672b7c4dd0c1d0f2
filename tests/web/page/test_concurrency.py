"""No decision is lost or changed by other tabs, editors, file managers or a stopped server."""

import csv

from playwright.sync_api import expect

from tests.web.conftest import hash_image, swap_files
from tests.web.page.conftest import (
    enter_class,
    expect_saved_count,
    expect_tiles,
    find_tile,
    open_view,
    press_keys,
    read_labels,
    request_refresh,
    wait_until_saved,
)
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL


def test_decisions_follow_renamed_and_swapped_files(
    page, client, start_review, model_path, review_directory, annotation_path
):
    paths = [review_directory / "cyan" / f"{index}.png" for index in range(8, 13)]
    keys = list(map(hash_image, paths))
    for key, label in zip(keys, "abcd", strict=False):
        find_tile(page, key).click()
        enter_class(page, label)
    expect_saved_count(page, 4)
    paths[0].rename(review_directory / "renamed.png")
    swap_files(paths[1], paths[2])
    paths[3].unlink()
    paths[4].unlink()
    request_refresh(page)
    expect_saved_count(page, 3)
    expect(page.locator("#notes")).to_contain_text("cyan/11.png: d")
    expect(find_tile(page, keys[4])).to_contain_text("File missing")
    find_tile(page, keys[4]).click()
    press_keys(page, "x")
    expect(page.locator("#error")).to_contain_text("missing file: cyan/12.png")
    open_view(page, "decided")
    expect(find_tile(page, keys[0])).to_have_attribute("title", "new/renamed.png")
    expect(find_tile(page, keys[3])).to_contain_text("File missing")

    client.stop()
    swap_files(paths[1], review_directory / "renamed.png")
    start_review(model_path, review_directory, port=client.port)
    page.reload()
    expect(expect_tiles(page, 3).locator("b")).to_have_text(["c", "b", "a"])
    expect(page.locator("#notes")).to_contain_text("cyan/11.png: d")
    with annotation_path.open() as file:
        rows = [(row["path"], row["label"]) for row in csv.DictReader(file)]
    assert rows == [
        ("new/cyan/9.png", "a"),
        ("new/cyan/10.png", "b"),
        ("new/renamed.png", "c"),
        ("new/cyan/11.png", "d"),
    ]


def test_decisions_that_a_spreadsheet_dropped_are_offered_back(page, annotation_path):
    press_keys(page, "x")
    expect_saved_count(page, 1)
    opened_content = annotation_path.read_text()
    press_keys(page, *"sssss")
    expect_saved_count(page, 6)
    annotation_path.write_text(opened_content.replace(REJECT_LABEL, "hat"))
    request_refresh(page)
    expect(page.locator("#lost")).to_contain_text("5 decisions")
    page.get_by_role("button", name="Restore").click()
    expect_saved_count(page, 6)
    expect(page.locator("#lost")).to_be_hidden()
    assert read_labels(annotation_path) == ["hat", *[UNLABELLED_LABEL] * 5]

    annotation_path.write_text(opened_content)  # also reverts the edit to "hat"
    request_refresh(page)
    expect(page.locator("#lost")).to_contain_text("6 decisions")
    page.get_by_role("button", name="Discard").press("Enter")
    expect(page.locator("#lost")).to_be_hidden()
    assert annotation_path.read_text() == opened_content


def test_undo_reverts_only_the_named_decision_of_its_tab(page, open_page, client, annotation_path):
    name = page.locator(".tile.cursor").get_attribute("title")
    enter_class(page, "hat")
    expect_saved_count(page, 1)
    second_page = open_page(client, "all")
    expect(second_page.locator("#undo")).to_be_disabled()
    expect_tiles(second_page, 29)
    press_keys(second_page, "x")
    expect_saved_count(second_page, 2)

    page.reload()
    expect(page.locator("#undo")).to_contain_text(f"hat: {name}")
    press_keys(page, "u", "u")
    expect(page.locator("#redo")).to_contain_text(f"hat: {name}")
    wait_until_saved(page)
    assert read_labels(annotation_path) == [REJECT_LABEL]
    press_keys(page, "Control+Shift+z")
    expect_saved_count(page, 2)
    assert read_labels(annotation_path) == [REJECT_LABEL, "hat"]

    annotation_path.write_text(annotation_path.read_text().replace(",hat,", ",cap,"))
    press_keys(page, "u")
    expect(page.locator("#error")).to_contain_text(f"{name} is now cap")
    assert read_labels(annotation_path) == [REJECT_LABEL, "cap"]


def test_edit_is_resent_and_keys_are_blocked_while_the_server_is_down(
    page, client, start_review, model_path, review_directory, annotation_path
):
    held_requests = []
    page.route("**/api/decisions", held_requests.append, times=1)
    with page.expect_request("**/api/decisions"):
        press_keys(page, "x")
    client.stop()
    expect_tiles(page, 29)
    held_requests[0].continue_()
    expect(page.locator("#saved")).to_contain_text("1 edit not saved")
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator("#actions .primary")).to_be_disabled()
    cursor_key = page.locator(".tile.cursor").get_attribute("data-id")
    press_keys(page, "s", "1", "r", "u")
    expect(page.locator(".tile.cursor")).to_have_attribute("data-id", cursor_key)

    start_review(model_path, review_directory, port=client.port)
    expect_saved_count(page, 1)
    expect(page.locator("#banners > :visible")).to_have_count(0)
    assert read_labels(annotation_path) == [REJECT_LABEL]


def test_dialog_does_not_overwrite_a_decision_of_another_tab(
    page, open_page, client, annotation_path
):
    name = page.locator(".tile.cursor").get_attribute("title")
    press_keys(page, "n")
    page.keyboard.type("hat")
    second_page = open_page(client, "all")
    expect_tiles(second_page, 30)
    press_keys(second_page, "x")
    expect_saved_count(second_page, 1)
    request_refresh(page)
    expect_tiles(page, 29)
    press_keys(page, "Enter")
    expect(page.locator("#error")).to_contain_text(f"{name} is now rejected")
    assert read_labels(annotation_path) == [REJECT_LABEL]


def test_dialect_and_notes_of_the_list_are_preserved(page, review_directory, annotation_path):
    rows = b"new/cyan/8.png;teal;- check later\r\nnew/cyan/9.png;teal;;=A1 has no title\r\n"
    annotation_path.write_bytes(b"path;label;remark\r\n" + rows)
    request_refresh(page)
    expect_saved_count(page, 2)
    find_tile(page, hash_image(review_directory / "yellow" / "8.png")).click()
    press_keys(page, "x")
    expect_saved_count(page, 3)
    lines = annotation_path.read_bytes().split(b"\r\n")
    assert [line.rpartition(b";")[0] for line in lines] == [
        b"path;label;remark;note;picked for review",
        b"new/cyan/8.png;teal;- check later;;",
        b"new/cyan/9.png;teal;;=A1 has no title;",
        b"new/yellow/8.png;(refuse);;;yes",
        b"",
    ]
    assert len(read_manifest(annotation_path)) == 3


def test_unreadable_list_blocks_decisions_until_it_is_repaired(page, annotation_path):
    annotation_path.write_text("not a list")
    request_refresh(page)
    expect(page.locator("#offline")).to_contain_text(str(annotation_path))
    press_keys(page, "x")
    annotation_path.write_text("path,label\nnew/cyan/8.png,teal\n")
    request_refresh(page)
    expect_tiles(page, 29)
    expect(page.locator("#banners > :visible")).to_have_count(0)
    assert read_labels(annotation_path) == ["teal"]
