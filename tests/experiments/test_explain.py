import json
import re
import shutil

import pytest

from tests.conftest import assert_cli_error, find_single_file, invoke_cli, read_all_results
from tests.experiments.synthetic_results import write_user_method
from tests.user_modules import unload_user_modules
from utl.encoders.config import PretrainedModel
from utl.experiments.explaining import nearest_neighbors
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, read_words

# The unknown word is the prompt for "zero", and its probability increases with the MLS score.
EXPLANATION_HOOKS = """
    def learned_tokens(self):
        return {"greeting": self.backbone.embed(self.backbone.tokenize("hello world"))}

    def unknown_features(self):
        return self.backbone.encode_names(["zero"], "a photo of a {}.")

    def unknown_shares(self, features):
        return (self.classifier()(features).scores["mls"] / 10).exp()[:, None]
"""


@pytest.fixture(autouse=True)
def limit_basis_words(monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "read_words", lambda _: read_words(BASIS_WORDS_FILE)[:9])


def test_explain_recovers_a_known_name_tokens_and_image(run_bench, tmp_path):
    method = write_user_method(tmp_path / "lab")
    output = tmp_path / "output"
    method.write_text(method.read_text() + EXPLANATION_HOOKS)
    run_bench("--method", method)
    assert_cli_error(invoke_cli("explain", output), "--method")
    text = invoke_cli("explain", output, "--method", method, "--top", 1).stdout
    assert re.search(r"^1 +zero +1\.000 +(un)?known class$", text, re.MULTILINE)
    assert re.search(r"^greeting +2 +world ", text, re.MULTILINE)
    scores = json.loads(find_single_file(output, "scores.json").read_text())
    _, image = max(zip(scores["scores"]["mls"], scores["images"], strict=True))
    assert re.search(rf"^1 +{re.escape(image)} ", text, re.MULTILINE)

    method.with_name("helper.py").write_text("SIGN = -1\n")
    unload_user_modules(tmp_path)
    assert_cli_error(invoke_cli("explain", output, "--method", method), "means", "utl bench")


def test_tables_depend_on_the_hooks_of_the_method(run_bench, tmp_path):
    run_bench("--method", "utl", "--method", "coop", "--method", "clip")
    output = tmp_path / "output"
    utl, coop = (invoke_cli("explain", output / "digits" / name).stdout for name in ("utl", "coop"))
    assert all(text in utl for text in ("names nearest", "test images", "open context"))
    assert ("tokens nearest" in coop, "test images" in coop) == (True, False)
    assert_cli_error(invoke_cli("explain", output / "digits" / "clip"), "clip", "--by-class")
    assert_cli_error(invoke_cli("explain", output), str(output), "3 runs")


def test_utl_plus_lists_the_top_images_of_its_unknown_words(run_bench, tmp_path):
    run_bench("--method", "utl+")
    text = invoke_cli("explain", tmp_path / "output", "--top", 3).stdout
    assert len(re.findall(r"^1 +digit_\d+ ", text, re.MULTILINE)) == 3


def test_explain_loads_the_pinned_backbone(run_bench, weights_file, tmp_path, monkeypatch):
    unpinned_file = shutil.copy(weights_file, tmp_path / "latest.safetensors")
    monkeypatch.setattr(PretrainedModel, "pinned_name", str(weights_file))
    run_bench("--method", "coop", "--backbone", unpinned_file)
    (result,) = read_all_results(tmp_path / "output")
    assert (result["backbone"], result["pinned_backbone"]) == (
        str(unpinned_file),
        str(weights_file),
    )
    unpinned_file.unlink()
    assert invoke_cli("explain", tmp_path / "output").exit_code == 0
