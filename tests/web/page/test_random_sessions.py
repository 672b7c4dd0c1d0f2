"""After each step of a random session, the list, both tabs and the model match a reference."""

import csv
import random

import pytest
from playwright.sync_api import expect

from tests.classifier.synthetic_images import write_classes
from tests.web.conftest import (
    CLASSES,
    hash_image,
    load_refitted_model,
    read_training_labels,
    swap_files,
)
from tests.web.page.conftest import (
    enter_class,
    find_tile,
    open_view,
    press_keys,
    run_refit,
    wait_until_saved,
)
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL

# Between its first and its last refit, each session is a permutation of these steps.
STEP_COUNTS = {
    "decide_images": 10,
    "undo_edit": 6,
    "redo_edit": 4,
    "edit_list": 1,
    "rename_file": 3,
    "swap_contents": 2,
    "toggle_file": 2,
    "restart_server": 3,
    "refit_model": 2,
}
TITLES = {REJECT_LABEL: "rejected", UNLABELLED_LABEL: "skipped"}
KEYS = {REJECT_LABEL: "x", UNLABELLED_LABEL: "s", None: "Delete"}
READ_TILES_SCRIPT = """tiles => tiles.map(
    (tile) => [tile.dataset.id, tile.querySelector("b").textContent, tile.matches(".missing")]
)"""


class Tab:
    def __init__(self, page):
        self.page = page
        self.stacks = {"u": [], "y": []}  # by key: edits of the form {key: (expected, label)}


class RandomSession:
    """Performs each step on the page or the files, and on the reference state."""

    def __init__(self, seed, start_review, open_page, model_path, train_directory, list_path):
        self.rng = random.Random(seed)
        self.start_review = start_review
        self.list_path = list_path
        self.directory = write_classes(list_path.with_name("new"), "abcde", first=8, count=1)
        training_path = train_directory / CLASSES[0] / "0.png"
        self.training_key = hash_image(training_path)
        self.sources = [self.directory, training_path.parent]
        self.paths = {hash_image(path): path for path in sorted(self.directory.rglob("*.png"))}
        self.deleted_contents = {}
        self.loaded_keys = {*self.paths, self.training_key}
        self.labels = {}
        self.original_labels = {hash_image(p): p.parent.name for p in train_directory.glob("*/*")}
        self.trained_labels = {model_path: self.original_labels}
        self.model_path = model_path
        self.client = start_review(model_path, *self.sources)
        self.tabs = [Tab(open_page(self.client, "decided")) for _ in range(2)]
        self.client.post_labels([training_path], CLASSES[1])
        self.labels[self.training_key] = CLASSES[1]

    def apply_edit(self, edit):
        """Apply the changes of `edit` that have no conflict, and return their inverse."""
        inverse = {}
        for key, (expected, label) in edit.items():
            is_available = key in self.loaded_keys and (
                expected or key not in self.deleted_contents
            )
            if is_available and self.labels.get(key) == expected != label:
                self.labels[key] = label
                inverse[key] = (label, expected)
        self.labels = {key: label for key, label in self.labels.items() if label}
        return inverse

    def decide_images(self, tab):
        keys = [*self.paths, self.training_key]
        decided_keys = [key for key in keys if key in self.labels]
        undecided_keys = [key for key in self.paths if key not in self.labels]
        candidates = self.rng.choice([keys for keys in (decided_keys, undecided_keys) if keys])
        keys = self.rng.sample(candidates, min(len(candidates), self.rng.randint(1, 2)))
        label = self.rng.choice([*KEYS, "hat", "cap", CLASSES[2]])
        self.assign_label(tab, keys, label)

    def assign_label(self, tab, keys, label):
        open_view(tab.page, "decided" if keys[0] in self.labels else "all")
        for key in keys:
            find_tile(tab.page, key).locator(".checkbox").dispatch_event("click")
        if label in KEYS:
            press_keys(tab.page, KEYS[label], "Escape")
        else:
            enter_class(tab.page, label)
        if inverse := self.apply_edit({key: (self.labels.get(key), label) for key in keys}):
            tab.stacks = {"u": [*tab.stacks["u"], inverse], "y": []}
        open_view(tab.page, "decided")

    def revert_edit(self, tab, key, opposite_key):
        press_keys(tab.page, key)
        if tab.stacks[key] and (inverse := self.apply_edit(tab.stacks[key].pop())):
            tab.stacks[opposite_key].append(inverse)

    def undo_edit(self, tab):
        self.revert_edit(tab, "u", "y")

    def redo_edit(self, tab):
        tab = tab if tab.stacks["y"] else self.tabs[self.tabs.index(tab) - 1]
        self.revert_edit(tab, "y", "u")
        wait_until_saved(tab.page)

    def edit_list(self, _):
        content = self.list_path.read_text(encoding="utf-8")
        self.list_path.write_text(content.replace(REJECT_LABEL, "boot"), encoding="utf-8")
        self.labels |= {key: "boot" for key, label in self.labels.items() if label == REJECT_LABEL}

    def rename_file(self, _):
        key = self.rng.choice(list(self.paths))
        self.paths[key] = self.paths[key].rename(self.directory / f"{self.rng.random()}.png")

    def swap_contents(self, _):
        first, second = self.rng.sample(list(self.paths), 2)
        swap_files(self.paths[first], self.paths[second])
        self.paths |= {first: self.paths[second], second: self.paths[first]}

    def toggle_file(self, _):
        """Delete a file, or restore the deleted one under a new name if the review has it."""
        if restorable_keys := self.deleted_contents.keys() & self.loaded_keys:
            (key,) = restorable_keys
            self.paths[key] = self.directory / "restored.png"
            self.paths[key].write_bytes(self.deleted_contents.pop(key))
        else:
            key = self.rng.choice(list(self.paths))
            self.deleted_contents[key] = self.paths[key].read_bytes()
            self.paths.pop(key).unlink()

    def restart_server(self, tab):
        """Restart on any of the last models, after withdrawing a decision that it has learned."""
        self.model_path = self.rng.choice(list(self.trained_labels)[-2:])
        trained = self.trained_labels[self.model_path]
        if keys := [key for key in self.paths if key in trained and key in self.labels]:
            self.assign_label(tab, [self.rng.choice(keys)], None)
            wait_until_saved(tab.page)
        self.client.stop()
        self.swap_contents(tab)
        self.client = self.start_review(self.model_path, *self.sources, port=self.client.port)
        self.loaded_keys = {*self.paths, self.training_key}
        tab.page.reload()

    def get_effective_labels(self):
        return {
            key: label
            for key, label in self.labels.items()
            if label != UNLABELLED_LABEL and key not in self.deleted_contents
        }

    def refit_model(self, tab):
        number = len(self.trained_labels)
        run_refit(tab.page, number)
        expected = self.original_labels | self.get_effective_labels()
        assert read_training_labels(load_refitted_model(self.list_path, number)) == expected
        self.model_path = self.list_path.with_name(f"model-reviewed-{number}.safetensors")
        self.trained_labels[self.model_path] = expected
        open_view(tab.page, "decided")

    def assert_page_matches(self, tab):
        wait_until_saved(tab.page)
        present_count = len(self.labels.keys() - self.deleted_contents.keys())
        expect(tab.page.locator("#saved")).to_contain_text(f"{present_count} decision")
        assert sorted(tab.page.locator(".tile").evaluate_all(READ_TILES_SCRIPT)) == sorted(
            [key, TITLES.get(label, label), key in self.deleted_contents]
            for key, label in self.labels.items()
            if key in self.loaded_keys
        )
        assert tab.page.locator("#undo").is_enabled() == bool(tab.stacks["u"])
        assert tab.page.locator("#lost").is_hidden()
        assert tab.page.locator("#file").inner_text() == self.model_path.name
        trained = self.trained_labels[self.model_path]
        added_count = len(self.get_effective_labels().items() - trained.items())
        removed_count = sum(
            self.labels.get(key, UNLABELLED_LABEL) == UNLABELLED_LABEL
            for key, _ in trained.items() - self.original_labels.items()
        )
        words = tab.page.locator("#unapplied").inner_text().split()
        counts = [count for count in (added_count, removed_count) if count]
        assert [int(word) for word in words if word.isdigit()] == counts

    def assert_list_matches(self):
        """Each path holds the content that was decided, unless that content is deleted."""
        with self.list_path.open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        labels = {}
        for row in rows:
            key = row["content hash"].partition(":")[0]
            assert key in self.deleted_contents or key == hash_image(
                self.list_path.parent / row["path"]
            )
            labels[key] = row["label"]
        assert labels == self.labels and len(rows) == len(labels)


@pytest.mark.parametrize("seed", range(2))
def test_list_page_and_model_agree(
    seed, start_review, open_page, model_path, train_directory, annotation_path
):
    session = RandomSession(
        seed, start_review, open_page, model_path, train_directory, annotation_path
    )
    steps = [step for step, count in STEP_COUNTS.items() for _ in range(count)]
    session.rng.shuffle(steps)
    for tab in session.tabs:
        session.assert_page_matches(tab)
    for step in [*["decide_images"] * 3, "refit_model", *steps, "refit_model"]:
        tab = session.rng.choice(session.tabs)
        getattr(session, step)(tab)
        wait_until_saved(tab.page)
        for tab in session.tabs:
            session.assert_page_matches(tab)
        session.assert_list_matches()
