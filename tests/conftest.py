import json
from itertools import pairwise
from pathlib import Path

import open_clip
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from tests import synthetic_datasets
from tests import synthetic_large_datasets as large
from tests.synthetic_openood import write_openood
from tests.user_modules import unload_user_modules
from utl.cli.main import main
from utl.encoders.backbone import Backbone
from utl.methods import get_installed_methods

PROJECT_ROOT = Path(__file__).parents[1]
SHARED_DIRECTORY = PROJECT_ROOT.parent / "shared"
# The safetensors header that declares the architecture of a tiny CLIP.
OPENAI_METADATA = {"architecture": "openai"}


def make_random_clip(seed=0, vision=None):
    """Return a tiny CLIP. Biases and norm weights are random, so that omitting one fails a test."""
    torch.manual_seed(seed)
    clip = open_clip.CLIP(
        embed_dim=32,
        vision_cfg=vision or {"image_size": 32, "patch_size": 8, "width": 128, "layers": 2},
        text_cfg={"width": 128, "heads": 2, "layers": 2},
        quick_gelu=True,
    )
    clip.eval().requires_grad_(False)
    for parameter in clip.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        parameter.copy_(parameter.half())  # OpenAI's checkpoints hold float16 values
    return clip


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("UTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("DATA", raising=False)
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def isolate_user_modules(tmp_path_factory):
    """Unload the modules that a test imported from its temporary files."""
    yield
    unload_user_modules(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def clip():
    return make_random_clip()


@pytest.fixture(scope="session")
def backbone(clip):
    return Backbone.from_model(clip, "tiny", "cpu")


@pytest.fixture(scope="session")
def weights_file(clip, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(clip.state_dict(), path, metadata=OPENAI_METADATA)
    return path


@pytest.fixture(scope="session")
def other_weights_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "other.safetensors"
    save_file(make_random_clip(seed=1).state_dict(), path, metadata=OPENAI_METADATA)
    return path


# Config overrides that reduce the word, crop and epoch counts of the slow methods.
SMALL_OVERRIDES = [
    *("TRAINER.OPENUTLPLUS.BASIS_WORDS", 120, "TRAINER.OPENUTLPLUS.NEGATIVE_WORDS", 200),
    *("TRAINER.OPENPROTOTYPESPLUS.NEGATIVE_WORDS", 200),
    *("TRAINER.OPENNEGLABEL.CANDIDATES", 200, "TRAINER.OPENNEGLABEL.GROUPS", 5),
    *("TRAINER.OPENADANEG.CANDIDATES", 200),
    *("TRAINER.OPENIDLIKE.CROPS", 4, "TRAINER.OPENIDLIKE.KEPT_CROPS", 1),
    *("TRAINER.OPENIDLIKE.OUTLIER_PROMPTS", 3, "TRAINER.OPENNEGPROMPT.NEGATIVE_EPOCHS", 2),
]


def get_small_overrides(*methods):
    """Return the small overrides of `methods`. Commands reject the keys of unselected methods."""
    selected_methods = [
        method for name, method in get_installed_methods(True).items() if name in methods
    ]
    key_prefixes = tuple(f"TRAINER.{method.trainer.upper()}." for method in selected_methods)
    overrides = ["TRAINER.UTL.BASIS_WORDS", 120, *SMALL_OVERRIDES]
    pairs = zip(overrides[::2], overrides[1::2], strict=True)
    return [argument for pair in pairs if pair[0].startswith(key_prefixes) for argument in pair]


def get_method_names(arguments, default="utl"):
    return [name for flag, name in pairwise(arguments) if flag == "--method"] or [default]


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A data root with a small synthetic copy of every benchmark. Tests must not modify it."""
    root = tmp_path_factory.mktemp("data")
    synthetic_datasets.write_tiny_imagenet(root)
    for class_count in (10, 100):
        synthetic_datasets.write_cifar_pickles(root, class_count)
    synthetic_datasets.write_clothing(root / "clothing")
    large.write_imagenet(root / "imagenet")
    for level in ("easy", "hard"):
        large.write_shift(root / "winter21_whole", level)
    large.write_long_tail(root / "ImageNet_LT")
    large.write_inaturalist(root / "iNaturalist")
    large.write_places(root / "places365", official=True)
    write_openood(root / "openood", root / "imagenet")
    return root


def invoke_cli(*arguments, command=main):
    return CliRunner().invoke(
        command, [str(argument) for argument in arguments], catch_exceptions=False
    )


@pytest.fixture
def run_bench(weights_file, tmp_path):
    """Run `utl bench` with the tiny CLIP and small overrides, which `arguments` may override."""

    def run_command(*arguments, dataset="digits", shots=4, output="output", splits=(0,)):
        options = ["--backbone", weights_file, "--output", tmp_path / output, "--device", "cpu"]
        options += [argument for split in splits for argument in ("--split", split)]
        overrides = ["OPTIM.MAX_EPOCH", 3]
        if "TRAINER.UTL.BASIS_FILE" not in arguments:
            overrides += get_small_overrides(*get_method_names(arguments))
        return invoke_cli("bench", dataset, shots, *options, *overrides, *arguments)

    return run_command


def read_all_results(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.rglob("results.json"))]


def find_single_file(directory, file_name):
    (path,) = directory.rglob(file_name)
    return path


def assert_cli_error(result, *expected_fragments):
    """Assert that the command failed with one error message that has each of the fragments."""
    assert result.exit_code != 0
    assert result.stderr.count("Error:") == 1
    assert "Traceback" not in result.output
    for fragment in expected_fragments:
        assert fragment in result.stderr


def load_run_state_dict(directory):
    return load_file(find_single_file(directory, "model.safetensors"))


def are_state_dicts_equal(first, second):
    """Return whether two state dicts have the same keys and identical tensors."""
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )
