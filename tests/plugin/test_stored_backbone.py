"""A checkpoint is resumed, evaluated and loaded with the backbone that it was trained with."""

import shutil
import sys

import pytest
from safetensors.torch import save_file

import utl
from tests.conftest import read_all_results
from tests.encoders import models
from tests.encoders.conftest import hub as hub
from tests.encoders.test_fingerprints import DINOV3_FINGERPRINT
from tests.encoders.test_revisions import upstream as upstream
from utl.encoders.backbone import Backbone
from utl.training.run_config import RunConfig


@pytest.fixture
def build_linear_trainer(make_trainer):
    def build_trainer(backbone_name, output="run"):
        keys = ["TRAINER.NAME", "OpenLinearMLS", "MODEL.BACKBONE.NAME", str(backbone_name)]
        return make_trainer(*keys, output=output)

    return build_trainer


@pytest.fixture
def assert_reopens(build_linear_trainer, tmp_path, monkeypatch):
    def assert_same_results(backbone_name):
        directory = tmp_path / "output/run"
        (expected,) = read_all_results(directory)
        build_linear_trainer(backbone_name).train()  # resumes
        monkeypatch.setattr(sys, "argv", ["train.py", "--eval-only", "--model-dir", str(directory)])
        evaluation = build_linear_trainer(backbone_name, "evaluation")
        evaluation.load_model(str(directory))
        evaluation.test()
        results = read_all_results(tmp_path / "output")
        assert len(results) == 2
        for result in results:
            for field in ("by_score", "settings", "backbone", "pinned_backbone"):
                assert result.get(field) == expected.get(field)
        for path in (directory, directory / "prompt_learner/model.pth.tar-3"):
            assert utl.load_run(path).backbone.fingerprint == expected["settings"]["WEIGHTS"]

    return assert_same_results


@pytest.mark.parametrize("kind", ["dinov3", "undeclared architecture"])
def test_a_checkpoint_of_0_4_0_keeps_its_encoder(
    build_linear_trainer, assert_reopens, hub, clip, backbone, tmp_path, monkeypatch, kind
):
    if kind == "dinov3":
        directory = models.create_snapshot(hub, "tiny/dinov3")
        models.save_timm(directory, models.DINOV3, models.DINOV3_ARGS)
        models.write_integer_weights(directory)
        name = "timm:tiny/dinov3"
        stored_backbone = Backbone.load(name, "cpu", fingerprint=DINOV3_FINGERPRINT)
    else:
        name = str(tmp_path / "bare.safetensors")
        save_file(clip.state_dict(), name)
        stored_backbone = Backbone.load(name, "cpu", fingerprint=backbone.fingerprint)
    with monkeypatch.context() as patch:
        patch.setattr(RunConfig, "load_backbone", lambda _: stored_backbone)
        build_linear_trainer(name).train()
    assert_reopens(name)


def test_a_checkpoint_keeps_its_hub_commit(build_linear_trainer, assert_reopens, upstream, hub):
    models.save_timm(upstream.create_repository("pinned/resnet"), "test_resnet", {})
    build_linear_trainer("timm:pinned/resnet").train()
    upstream.commit_new_weights()
    shutil.rmtree(hub)
    assert_reopens("timm:pinned/resnet")
