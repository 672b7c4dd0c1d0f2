"""A hub model is pinned to one commit, whatever is committed upstream later."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.encoders import models
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.registry import make_backbone_name_absolute

FIRST_COMMIT = "1" * 40
SECOND_COMMIT = "2" * 40


class MockHub:
    """Upstream repositories in a directory. Downloads fill the cache as the real client's do."""

    def __init__(self, directory, hub_cache):
        self.directory = directory
        self.hub_cache = hub_cache
        self.head = FIRST_COMMIT

    def create_repository(self, repository):
        """Return the empty directory of the first commit."""
        commit_directory = self.directory / repository / FIRST_COMMIT
        commit_directory.mkdir(parents=True)
        return commit_directory

    def commit_new_weights(self):
        """Advance every repository to a second commit, with other weights and no tokenizer."""
        self.head = SECOND_COMMIT
        for first_directory in list(self.directory.rglob(FIRST_COMMIT)):
            second_directory = first_directory.with_name(SECOND_COMMIT)
            shutil.copytree(first_directory, second_directory)
            (second_directory / "tokenizer.json").write_text("incompatible")
            for path in first_directory.glob("*.safetensors"):
                state_dict = {key: 2 * tensor for key, tensor in load_file(path).items()}
                save_file(state_dict, second_directory / path.name)

    def has_file(self, repository, file_name, revision=None):
        return (self.directory / repository / (revision or self.head) / file_name).is_file()

    def download_file(self, repository, file_name, revision=None):
        commit = revision or self.head
        content = (self.directory / repository / commit / file_name).read_bytes()
        root = self.hub_cache / f"models--{repository.replace('/', '--')}"
        snapshot = root / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        if revision is None:  # only a download by branch updates the cached reference
            models.create_snapshot(self.hub_cache, repository, commit)
        (snapshot / file_name).write_bytes(content)
        return str(snapshot / file_name)


@pytest.fixture
def upstream(hub, tmp_path, monkeypatch):
    mock_hub = MockHub(tmp_path / "upstream", hub)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_hub.download_file)
    monkeypatch.setattr(huggingface_hub, "file_exists", mock_hub.has_file)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: SimpleNamespace(size=1))
    return mock_hub


def publish_siglip(upstream, repository, tokenizer_repository):
    # Tokenizers are memoized by repository and revision, so each test uses its own names.
    directory = upstream.create_repository(repository)
    text_config = models.SIGLIP["text_cfg"] | {"hf_tokenizer_name": tokenizer_repository}
    models.save_clip(directory, models.SIGLIP | {"text_cfg": text_config}, models.SQUASHED)
    models.save_tokenizer(directory)


def test_tokenizer_download_after_an_upstream_commit_keeps_the_weights(upstream):
    publish_siglip(upstream, "late/tokenizer", "late/tokenizer")
    backbone = Backbone.load("hf-hub:late/tokenizer", "cpu")
    upstream.commit_new_weights()
    assert backbone.tokenize("a") == [models.LETTERS.index("a")]
    assert Backbone.load("hf-hub:late/tokenizer", "cpu").fingerprint == backbone.fingerprint


def test_tokenizer_download_for_another_model_keeps_the_weights(upstream):
    publish_siglip(upstream, "shared/base", "shared/base")
    publish_siglip(upstream, "shared/large", "shared/base")
    expected = Backbone.load("hf-hub:shared/base", "cpu").fingerprint
    upstream.commit_new_weights()
    assert Backbone.load("hf-hub:shared/large", "cpu").tokenize("a") == [models.LETTERS.index("a")]
    assert Backbone.load("hf-hub:shared/base", "cpu").fingerprint == expected


@pytest.mark.parametrize(
    "name", ["hf-hub:pinned/siglip", "timm:pinned/resnet", "timm:test_resnet.r160_in1k"]
)
def test_pinned_name_loads_its_commit_on_another_machine(upstream, hub, name):
    publish_siglip(upstream, "pinned/siglip", "pinned/siglip")
    for repository in ("pinned/resnet", "timm/test_resnet.r160_in1k"):
        models.save_timm(upstream.create_repository(repository), "test_resnet", {})
    original = Backbone.load(name, "cpu")
    assert original.name == name
    assert make_backbone_name_absolute(original.pinned_name) == f"{name}@{FIRST_COMMIT}"

    upstream.commit_new_weights()
    shutil.rmtree(hub)
    latest = Backbone.load(name, "cpu")
    assert latest.pinned_name == f"{name}@{SECOND_COMMIT}"
    assert latest.fingerprint != original.fingerprint

    reloaded = Backbone.load(original.pinned_name, "cpu")
    assert reloaded.pinned_name == original.pinned_name
    assert reloaded.fingerprint == original.fingerprint
    pixels = torch.randn(1, 3, original.resolution, original.resolution)
    assert torch.equal(reloaded.encode_pixels(pixels), original.encode_pixels(pixels))
    if reloaded.has_text:
        assert reloaded.tokenize("a") == [models.LETTERS.index("a")]
    assert Backbone.load(name, "cpu").fingerprint == latest.fingerprint


def test_pinned_name_of_a_pair_pins_only_hub_models(weights_file, dino):
    backbone = Backbone.load(f"{weights_file}+timm:tiny/dino", "cpu")
    assert backbone.pinned_name == f"{weights_file}+timm:tiny/dino@{'0' * 40}"


def test_unknown_revision_raises_instead_of_loading_the_cached_commit(dino):
    with pytest.raises(UTLError, match="tiny/dino"):
        Backbone.load(f"timm:tiny/dino@{SECOND_COMMIT}", "cpu")
