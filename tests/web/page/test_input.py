"""Each key press or click makes the one decision that the page displays."""

from playwright.sync_api import expect

from tests.web.conftest import CLASSES, hash_image
from tests.web.page.conftest import (
    enter_class,
    expect_saved_count,
    expect_tiles,
    find_tile,
    open_view,
    press_keys,
    read_labels,
    wait_until_saved,
)
from utl.data.records import REJECT_LABEL


def test_confirming_decided_images_changes_nothing(page, annotation_path):
    press_keys(page, "1", "2", "s", "a")
    enter_class(page, "hat")
    expect_saved_count(page, 30)
    content = annotation_path.read_bytes()
    open_view(page, "decided")
    press_keys(page, "a", "r")
    wait_until_saved(page)
    assert annotation_path.read_bytes() == content
    expect(page.locator("#undo")).to_contain_text("hat: 27 images")


def test_double_click_makes_one_decision(page, annotation_path):
    open_view(page, "groups")
    page.get_by_role("button", name="Reject all").first.dblclick(delay=60)
    wait_until_saved(page)
    assert read_labels(annotation_path) == [REJECT_LABEL] * 6
    page.locator("#actions [data-key=x]").dblclick(delay=60)
    wait_until_saved(page)
    assert read_labels(annotation_path) == [REJECT_LABEL] * 7


def test_panel_shows_the_selection_that_the_keys_apply_to(page, review_directory, annotation_path):
    selected_keys = [hash_image(review_directory / CLASSES[0] / f"{i}.png") for i in (8, 9)]
    for key in selected_keys:
        find_tile(page, key).locator(".checkbox").click()
    find_tile(page, hash_image(review_directory / CLASSES[2] / "8.png")).click()
    expect(page.locator("aside h2")).to_have_text("2 images")
    sources = page.locator(".preview img").evaluate_all("images => images.map((i) => i.src)")
    assert [source.rpartition("/")[2] for source in sources] == selected_keys
    expect(page.locator(".top button span").first).to_have_text(CLASSES[0])
    press_keys(page, "1")
    expect_saved_count(page, 2)
    assert read_labels(annotation_path) == [CLASSES[0]] * 2


def test_catch_all_name_offers_to_reject(page, annotation_path):
    press_keys(page, "n")
    page.keyboard.type("Other")
    expect(page.locator("#choices li")).to_contain_text(["Reject", "New class “Other”"])
    press_keys(page, "Enter")
    enter_class(page, "unknown")  # a class of this model
    expect_saved_count(page, 2)
    assert read_labels(annotation_path) == [REJECT_LABEL, "unknown"]


def test_unknown_is_not_created_as_a_class_by_default(
    open_page, start_review, classifier, model_path, train_directory, review_directory
):
    (train_directory / "unknown").rename(train_directory / "green")
    classifier.fit(train_directory).save(model_path)
    client = start_review(model_path, review_directory)
    page = open_page(client, "all")
    expect_tiles(page, 30)
    enter_class(page, "unknown")
    expect_saved_count(page, 1)
    assert read_labels(client.session.annotations.path) == [REJECT_LABEL]


def test_selection_holds_for_a_group_button_and_after_an_invalid_name(page, annotation_path):
    open_view(page, "groups")
    page.get_by_role("button", name="Select all").first.click()
    exception = page.locator(".tile").nth(2)
    exception_key = exception.get_attribute("data-id")
    exception.locator(".checkbox").click()
    page.get_by_role("button", name="Name 5 selected").click()
    page.locator("#picker input").fill("#N/A")
    press_keys(page, "Enter")
    expect(page.locator("#error")).to_contain_text("#N/A")
    expect(page.locator("#target")).to_contain_text("5 images selected")
    enter_class(page, "hat")
    expect_saved_count(page, 5)
    assert read_labels(annotation_path) == ["hat"] * 5
    expect(find_tile(page, exception_key)).to_be_visible()


def test_dropped_directory_is_named_as_one(page, review_directory):
    drag_data = {"items": [], "files": [str(review_directory)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        event = {"type": event_type, "x": 400, "y": 300, "data": drag_data}
        devtools.send("Input.dispatchDragEvent", event)
    expect(page.locator("#error")).to_contain_text(f"{review_directory.name} is a directory")


def test_phone_shows_whole_class_names_on_bordered_buttons(
    open_page, start_review, classifier, model_path, train_directory, review_directory
):
    for index, name in enumerate(CLASSES):
        long_name = f"Stainless steel countersunk screw with a hexagonal socket, M{index}"
        (train_directory / name).rename(train_directory / long_name)
    classifier.fit(train_directory).save(model_path)
    page = open_page(start_review(model_path, review_directory), "all")
    page.set_viewport_size({"width": 390, "height": 844})
    expect_tiles(page, 30).last.click()
    expect(page.locator("aside h2")).to_contain_text("Stainless")
    for text in page.locator("aside h2, .top button span").all():
        expect(text).to_be_in_viewport(ratio=1)
        assert text.evaluate("node => node.scrollWidth <= node.clientWidth")
    accent_color = page.locator("#refit").evaluate("node => getComputedStyle(node).borderColor")
    for button in page.locator(".top button").all():
        expect(button).to_have_css("border-color", accent_color)
        assert button.bounding_box()["height"] >= 40


def test_every_view_fits_the_viewport(page):
    press_keys(page, "x", "s", "u")
    expect_saved_count(page, 1)
    for width, height in [(320, 568), (390, 844), (820, 600), (1280, 640)]:
        page.set_viewport_size({"width": width, "height": height})
        open_view(page, "all")
        for button in page.locator("#actions > button:visible, header button").all():
            expect(button).to_be_in_viewport(ratio=1)
        for _ in range(page.locator("nav a").count()):
            press_keys(page, "]")
            for node in page.locator("html, main").all():
                assert node.evaluate("node => node.scrollWidth <= node.clientWidth")
