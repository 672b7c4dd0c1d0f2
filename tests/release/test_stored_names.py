"""The commands of the 0.4.0 fixtures still write every JSON field and tensor name that they wrote.

Dataclass fields and buffer names end up in files, so a rename in the source can change a format.
New names are allowed. Removing one takes a migration, and an entry in REMOVED_NAMES.
"""

import json
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from tests.conftest import find_single_file
from tests.release import commands
from tests.release.conftest import FIXTURES, run_command
from tests.release.inputs import TIMM_BACKBONE

RELEASE = FIXTURES / "0.4.0"
MODEL_NAMES = list(commands.get_model_commands("", ""))
# Glob patterns of the names that are no longer written, and that readers still accept.
REMOVED_NAMES = ["*tensors/seen.calibration"]
# The keys inside these fields are source paths and library names, and no part of a format.
ENVIRONMENT_FIELDS = ("sources", "libraries")

pytestmark = pytest.mark.usefixtures("working_directory")


def list_key_paths(value, prefix=""):
    """Return the path of every dictionary key in `value`, such as `model/expected/images`."""
    if isinstance(value, list | tuple):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, item in value.items():
        paths.add(f"{prefix}{key}")
        if key not in ENVIRONMENT_FIELDS:
            paths |= list_key_paths(item, f"{prefix}{key}/")
    return paths


def read_stored_file(path):
    """Return the content of a JSON file, a Dassl checkpoint or a safetensors file, as a dict."""
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.name.startswith("model.pth.tar"):
        return torch.load(path, weights_only=True)
    with safe_open(path, "pt") as file:
        (header,) = file.metadata().values()
        return {"tensors": dict.fromkeys(file.keys()), **json.loads(header)}


def assert_names_are_kept(path, release_path):
    written_names = list_key_paths(read_stored_file(path))
    missing_names = [
        key_path
        for key_path in sorted(list_key_paths(read_stored_file(release_path)) - written_names)
        if not any(fnmatchcase(key_path, pattern) for pattern in REMOVED_NAMES)
    ]
    assert not missing_names, f"{path} lacks names that {release_path} has"


def test_key_paths_descend_into_dictionaries_and_lists():
    value = {"a": {"b": 1}, "c": [{"d": None}, {"e": [2]}]}
    assert list_key_paths(value) == {"a", "a/b", "c", "c/d", "c/e"}


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_model_file_keeps_its_names_and_fingerprint(model_name, clip_backbone):
    shutil.copy(RELEASE / "review.csv", ".")
    shutil.copy(RELEASE / "models" / "utl+.utl", ".")
    arguments = commands.get_model_commands(clip_backbone, TIMM_BACKBONE)[model_name]
    run_command(*arguments, "-o", "model.utl")
    release_path = RELEASE / "models" / f"{model_name}.utl"
    assert_names_are_kept(Path("model.utl"), release_path)
    metadata = read_stored_file(Path("model.utl"))["model"]
    expected_metadata = read_stored_file(release_path)["model"]
    # `weights` is the backbone's fingerprint, which hashes the field names of its configuration.
    for key in ("weights", "method", "head", "score_rule", "labels", "words", "folders"):
        assert metadata[key] == expected_metadata[key]


def test_runs_and_episodes_keep_their_names(clip_backbone):
    for arguments in commands.get_experiment_commands(clip_backbone):
        run_command(*arguments)
    files = [("episodes", "episodes.json")]
    for method_directory in ("runs/digits/utl", "runs/digits/utl+"):
        for file_name in ("results.json", "scores.json", "model.safetensors"):
            files.append((method_directory, file_name))
    for directory, file_name in files:
        release_path = find_single_file(RELEASE / directory, file_name)
        assert_names_are_kept(find_single_file(Path(directory), file_name), release_path)


@pytest.mark.parametrize("trainer_name", commands.TRAINER_CONFIGS)
def test_dassl_run_keeps_its_names(trainer_name, clip_backbone):
    pytest.importorskip("dassl", reason="Dassl is not installed; see docs/dassl.md")
    directory = commands.train_dassl_trainer(trainer_name, clip_backbone)
    for file_name in ("results.json", "scores.json", "prompt_learner/model.pth.tar-3"):
        assert_names_are_kept(directory / file_name, RELEASE / directory / file_name)


def test_feature_store_keeps_its_directory_and_tensor_names(clip_backbone, cache_directory):
    arguments = commands.get_model_commands(clip_backbone, TIMM_BACKBONE)["utl+"]
    run_command(*arguments, "-o", "model.utl")

    def list_shard_tensors(cache_directory):
        names = set()
        for shard in (cache_directory / "features").rglob("*.safetensors"):
            with safe_open(shard, "pt") as file:
                tensor_names = file.keys()
            names |= {(shard.parent.name, tensor_name) for tensor_name in tensor_names}
        return names

    expected_names = list_shard_tensors(RELEASE / "cache")
    assert expected_names
    assert list_shard_tensors(cache_directory) >= expected_names
