from pathlib import Path

import pytest
from safetensors.torch import save_file

from tests.conftest import invoke_cli
from tests.release import inputs

FIXTURES = Path(__file__).parent


def run_command(*arguments):
    """Run `utl`, assert that it succeeds, and return its standard output."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="session")
def clip_files(tmp_path_factory):
    """The weights files that stand for ViT-B/16 and ViT-B/32 in the fixtures."""
    directory = tmp_path_factory.mktemp("release-weights")
    paths = [directory / "first.safetensors", directory / "second.safetensors"]
    for seed, path in enumerate(paths):
        save_file(inputs.make_clip_state_dict(seed), path)
    return paths


@pytest.fixture(scope="session")
def clip_backbone(clip_files):
    """The name of the first weights file, with its architecture declared."""
    return f"openai@{clip_files[0]}"


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release-hub")
    inputs.write_timm_repository(directory)
    return directory


@pytest.fixture(autouse=True)
def use_offline_hub(hub_cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A current directory with the images at the relative paths that the fixtures used."""
    directory = inputs.write_fit_inputs(tmp_path / "work")
    monkeypatch.chdir(directory)
    return directory
