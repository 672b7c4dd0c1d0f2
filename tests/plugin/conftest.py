"""These tests need Dassl, importable or cloned in $DASSL. Some also clone $COOP or $MAPLE."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import utl_dassl
from tests.conftest import get_small_overrides
from utl.methods import get_installed_methods
from utl.training.yaml_loader import get_shipped_config_path

PROJECT = Path(__file__).parents[2]
DIGITS_CONFIG = get_shipped_config_path("datasets/digits.yaml")
UTL_CONFIG = get_shipped_config_path("trainers/UTL/vit_b16_ep50.yaml")
FAST_UTL_KEYS = ["OPTIM.MAX_EPOCH", 3, *get_small_overrides("utl")]
TINY_INPUT_KEYS = ["INPUT.SIZE", "(32, 32)"]
EXTERNAL_TRAINER_KEYS = [*TINY_INPUT_KEYS, "DATALOADER.NUM_WORKERS", 0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skip into a failure if $COOP is set, so that a missing clone is noticed."""
    report = yield
    if report.skipped and os.environ.get("COOP"):
        report.outcome = "failed"
        report.longrepr = f"$COOP is set, so no plugin test may skip. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def require_dassl():
    if not os.environ.get("DASSL") and not importlib.util.find_spec("dassl"):
        pytest.skip("$DASSL is not set; see docs/dassl.md")
    utl_dassl.import_dassl("dassl")


def clone_checkout(variable_name, tmp_path):
    if not os.environ.get(variable_name):
        pytest.skip(f"${variable_name} is not set")
    directory = tmp_path / variable_name
    subprocess.run(["git", "clone", "-q", os.environ[variable_name], directory], check=True)
    return directory


@pytest.fixture
def coop(tmp_path):
    return clone_checkout("COOP", tmp_path)


def find_method_config(method):
    return next(get_shipped_config_path("trainers").glob(f"{method.trainer}/vit_b16*.yaml"))


def get_git_status(checkout):
    return subprocess.check_output(["git", "status", "--short", "--ignored"], cwd=checkout).decode()


def get_dassl_directory():
    return Path(sys.modules["dassl"].__file__).parents[1]


def run_python(*args, cwd, check=True):
    """Run Python with Dassl on PYTHONPATH, as `python train.py` requires."""
    command = [sys.executable, *map(str, args)]
    search_path = [str(get_dassl_directory()), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process


@pytest.fixture
def make_flags(weights_file, tmp_path):
    """Return train.py's arguments for a short run of UTL on digits."""

    def build_flags(*keys, options=(), output="run"):
        return [
            *("--dataset-config-file", DIGITS_CONFIG, "--config-file", UTL_CONFIG, "--seed", 1),
            *("--backbone", weights_file, "--output-dir", tmp_path / "output" / output),
            *options,
            *("DATASET.NUM_SHOTS", 4, *FAST_UTL_KEYS, *keys),
        ]

    return build_flags


@pytest.fixture
def make_cfg(weights_file, tmp_path):
    from dassl.config import get_cfg_default

    utl_dassl.register()

    def build_cfg(*keys, output="run", config_file=UTL_CONFIG):
        cfg = get_cfg_default()
        utl_dassl.extend_cfg(cfg)
        cfg.merge_from_file(DIGITS_CONFIG)
        cfg.merge_from_file(config_file)
        cfg.MODEL.BACKBONE.NAME = str(weights_file)
        cfg.OUTPUT_DIR = str(tmp_path / "output" / output)
        cfg.merge_from_list(["SEED", 1, "USE_CUDA", False, "DATASET.NUM_SHOTS", 4, *keys])
        method_names = [
            method.name
            for method in get_installed_methods().values()
            if method.trainer == cfg.TRAINER.NAME
        ]
        cfg.merge_from_list(["OPTIM.MAX_EPOCH", 3, *get_small_overrides(*method_names), *keys])
        cfg.freeze()
        return cfg

    return build_cfg


@pytest.fixture
def make_trainer(make_cfg):
    """Build a trainer in the test process."""
    from dassl.engine import build_trainer

    return lambda *keys, **options: build_trainer(make_cfg(*keys, **options))


@pytest.fixture
def restore_added_methods():
    from utl_dassl.plugin_keys import added_methods

    yield
    added_methods.clear()


def load_epoch_checkpoint(directory, epoch):
    return torch.load(directory / "prompt_learner" / f"model.pth.tar-{epoch}", weights_only=True)


def assert_same_run(plugin_result, bench_result):
    """The results must be equal except for the entry point, its code, the files and the cost."""
    plugin_sources = plugin_result["sources"].items()
    assert {item for item in plugin_sources if not item[0].startswith("utl_dassl/")} == set(
        bench_result["sources"].items()
    )
    ignored = dict.fromkeys(["files", "cost", "code", "sources"])
    assert plugin_result | ignored == bench_result | {"door": "plugin"} | ignored
    for field in ("parameters", "image_encoder", "device"):
        assert plugin_result["cost"][field] == bench_result["cost"][field]
