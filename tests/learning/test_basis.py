import re
import runpy

import numpy as np
import open_clip
import pytest
import torch
import wordnet
from safetensors.torch import load_file
from sklearn.decomposition import PCA

from tests.conftest import (
    PROJECT_ROOT,
    assert_cli_error,
    find_single_file,
    invoke_cli,
    read_all_results,
)
from utl.common.errors import UTLError
from utl.common.files import read_resource_table
from utl.data.task import read_categories
from utl.learning.basis import Basis, compute_principal_components, embed_words
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, WordFilter, parse_lemmas, read_words

CLASSES = [c for name in wordnet.STANDARD_CLASSES for c in read_categories(name)]


@pytest.fixture
def build(weights_file, tmp_path):
    try:
        wordnet.load_wordnet()
    except UTLError as error:
        pytest.skip(str(error))
    command = runpy.run_path(str(PROJECT_ROOT / "basis" / "build.py"))["main"]
    options = ["--backbone", weights_file, "-o", tmp_path / "basis.safetensors"]
    options += ["--save-words", tmp_path / "picked.txt"]
    return lambda *words: invoke_cli(*options, *words, command=command)


def test_words_are_embedded_without_the_start_token_and_with_padding(clip, backbone):
    words = ["dibble, dibber", "a very long name " * 5]
    expected = clip.token_embedding(open_clip.tokenize(words)[:, 1:9])
    assert torch.equal(embed_words(backbone, words, 8), expected)


def test_components_equal_scikit_learns():
    rows = torch.randn(30, 200, generator=torch.Generator().manual_seed(0)) + 5
    expected = PCA(8, svd_solver="full").fit(rows.double().numpy()).components_
    overlap = compute_principal_components(rows, 8).numpy() @ expected.T
    assert np.abs(overlap) == pytest.approx(np.eye(8), abs=1e-5)
    assert len(compute_principal_components(rows, 100)) == 29


def test_the_shipped_list_names_no_class_of_any_benchmark():
    words, names = read_words(BASIS_WORDS_FILE), dict(wordnet.read_imagenet21k_names())
    assert len(words) == 1000
    assert set(words) <= set(names.values())
    assert all(map(WordFilter([*CLASSES, *read_categories("digits")]).allows, words))
    large = [
        names.get(row["wnid"], "") for row in read_resource_table("classes/large_benchmarks.tsv")
    ]
    scene_names = [row["name"] for row in read_resource_table("classes/places365.tsv")]
    assert parse_lemmas(",".join(words)).isdisjoint(parse_lemmas(",".join(large + scene_names)))


def test_no_shipped_word_is_an_ancestor_or_descendant_of_a_standard_class(build):
    def get_lineage(wnid):
        return {node for path in wordnet.get_synset(wnid).hypernym_paths() for node in path}

    classes = {wordnet.get_synset(category.wnid) for category in CLASSES}
    ancestors = set().union(*(get_lineage(category.wnid) for category in CLASSES))
    ids = {word: [] for word in read_words(BASIS_WORDS_FILE)}
    for wnid, word in wordnet.read_imagenet21k_names():
        ids.get(word, []).append(wnid)
    for word, senses in ids.items():
        unrelated = (
            wordnet.get_synset(s) not in ancestors and not get_lineage(s) & classes for s in senses
        )
        assert any(unrelated), word


def test_the_default_build_gives_the_shipped_list_and_the_basis_of_a_run(
    build, run_bench, tmp_path
):
    assert re.search("11,367.*21,843", build().stderr)
    assert (tmp_path / "picked.txt").read_text() == BASIS_WORDS_FILE.read_text()
    run_bench("TRAINER.UTL.BASIS_WORDS", 1000)
    computed = load_file(find_single_file(tmp_path / "output", "model.safetensors"))["basis"]
    assert torch.equal(computed, load_file(tmp_path / "basis.safetensors")["basis"])


def test_custom_words_and_exclusions_with_their_relatives(build, tmp_path):
    (tmp_path / "own.txt").write_bytes(
        b"\xef\xbb\xbfdibble\r\n\r\nPoodle\r\nbirdcage\r\nSpade_Bit\r\nmugwort\r\nmasker\r\nmasker\r\n"
    )
    result = build("--words", tmp_path / "own.txt", "--exclude", "bit", "--exclude", "Dibbles")
    assert re.search(r"\bF\b.*\b2\b", result.stderr)
    assert sorted(read_words(tmp_path / "picked.txt")) == ["birdcage", "masker", "mugwort"]


def test_seed_and_sizes_are_settings(build, tmp_path):
    build("--seed", 2, "-T", 12, "-F", 5, "-M", 7)
    assert load_file(tmp_path / "basis.safetensors")["basis"].shape == (5, 7, 128)
    assert read_words(tmp_path / "picked.txt") != read_words(BASIS_WORDS_FILE)[:12]


def test_a_run_uses_the_basis_file_and_notices_when_it_changes(backbone, run_bench, tmp_path):
    file = tmp_path / "basis.safetensors"
    for words in (["zarf", "dibble", "trellis"], ["zarf", "dibble", "birdcage"]):
        basis = Basis.from_words(backbone, words, component_count=2, word_length=5)
        basis.save(file)
        assert "running" in run_bench("TRAINER.UTL.BASIS_FILE", file).stderr
    models = [load_file(path) for path in (tmp_path / "output").rglob("model.safetensors")]
    assert sorted(torch.equal(model["basis"], basis.vectors) for model in models) == [False, True]
    assert read_all_results(tmp_path / "output")[0]["notes"]["word_length"] == 5
    result = run_bench("TRAINER.UTL.BASIS_FILE", file, "TRAINER.UTL.BASIS_SIZE", 7)
    assert_cli_error(result, "BASIS_SIZE", "7", "2")


def test_a_basis_of_another_backbone_is_rejected(backbone, run_bench, other_weights_file, tmp_path):
    file, basis = (
        tmp_path / "basis.safetensors",
        Basis.from_words(backbone, ["zarf", "dibble"], 1, 4),
    )
    basis.save(file)
    result = run_bench("TRAINER.UTL.BASIS_FILE", file, "--backbone", other_weights_file)
    assert_cli_error(result, str(file), "basis/build.py")

    Basis(basis.vectors, basis.words, "RN50", "0").save(file)
    result = run_bench("TRAINER.UTL.BASIS_FILE", file, "--backbone", "ViT-B/16")
    assert_cli_error(result, "RN50", "ViT-B/16")
    assert "Loading" not in result.stderr


def test_a_basis_that_names_an_unknown_class_is_rejected(backbone, run_bench, tmp_path):
    Basis.from_words(backbone, ["zarf", "Five"], 1, 4).save(tmp_path / "basis.safetensors")
    result = run_bench("TRAINER.UTL.BASIS_FILE", tmp_path / "basis.safetensors")
    assert_cli_error(result, "'Five'", "--exclude")


def test_a_word_list_from_a_spreadsheet_reads_like_a_clean_one(tmp_path):
    (tmp_path / "words.csv").write_text('"dibble, dibber",\n;;\n bird  cage ;\nzarf\tcup\n')
    assert read_words(tmp_path / "words.csv") == ["dibble, dibber", "bird cage", "zarf, cup"]
