"""Checkpoints with other code, formats or settings, and corrupt ones."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import utl
from tests.conftest import PROJECT_ROOT, are_state_dicts_equal, find_single_file, read_all_results
from tests.own_methods import OFFSETS, write_file
from tests.plugin.conftest import find_method_config
from tests.release.inputs import make_clip_state_dict
from tests.user_modules import unload_user_modules
from utl.common.errors import UTLError
from utl.common.serialization import NewerFormatError
from utl.methods import get_method, load_method

EXTENDED = OFFSETS.replace("    scale: float", "    bias: float = 1.0\n    scale: float").replace(
    "    Settings = ", "    earlier_settings = {'bias': 0.0}\n    Settings = "
)


@pytest.fixture
def make_offsets_trainer(make_cfg, tmp_path):
    """Build a trainer for the source `code` of the Offsets method in docs/own-method.md."""
    from utl_dassl import api

    def build_trainer(*keys, code=OFFSETS, output="run"):
        unload_user_modules(tmp_path)  # as in a new process
        method = load_method(write_file(tmp_path / "offsets.py", code))
        cfg = make_cfg("TRAINER.NAME", "OpenOffsets", *keys, output=output)
        return type("Trainer", (api.MethodTrainer,), {"method": method})(cfg)

    return build_trainer


@pytest.fixture
def checkpoint_path(make_offsets_trainer, tmp_path):
    """The checkpoint of a finished run."""
    make_offsets_trainer().train()
    return find_single_file(tmp_path / "output", "model.pth.tar-3")


def update_checkpoint(checkpoint_path, **content):
    torch.save(torch.load(checkpoint_path) | content, checkpoint_path)


def evaluate_checkpoint(trainer, checkpoint_path):
    trainer.load_model(str(checkpoint_path.parents[1]))
    trainer.test()
    return read_all_results(checkpoint_path.parents[2] / "later")[0]


def test_edited_code_does_not_resume_and_evaluates_with_a_new_code_hash(
    make_offsets_trainer, checkpoint_path, tmp_path
):
    (first,) = read_all_results(tmp_path / "output")
    make_offsets_trainer().train()
    assert read_all_results(tmp_path / "output")[0] | {"cost": None} == first | {"cost": None}
    edited = OFFSETS.replace("return self.backbone.logits", "return -self.backbone.logits")
    with pytest.raises(UTLError, match=r"offsets\.py"):
        make_offsets_trainer(code=edited).train()
    evaluation = make_offsets_trainer(code=edited, output="later")
    fresh = evaluation.provenance.run.code
    assert evaluate_checkpoint(evaluation, checkpoint_path)["code"] not in (first["code"], fresh)
    with pytest.raises(UTLError, match=r"model\.pth\.tar-3.*offsets"):
        evaluate_checkpoint(
            make_offsets_trainer(code=OFFSETS.replace("self.offsets", "self.shifts")),
            checkpoint_path,
        )


def test_a_setting_missing_from_a_checkpoint_takes_its_earlier_value(
    make_offsets_trainer, checkpoint_path
):
    evaluation = make_offsets_trainer(code=EXTENDED, output="later")
    assert (
        evaluate_checkpoint(evaluation, checkpoint_path)["settings"]["TRAINER.OPENOFFSETS.BIAS"]
        == 0
    )
    assert evaluation.model.settings.bias == 0
    with pytest.raises(UTLError, match=r"TRAINER\.OPENOFFSETS\.BIAS"):
        make_offsets_trainer(code=EXTENDED).train()


def test_a_checkpoint_without_a_code_hash_resumes_with_a_new_code_hash(
    make_offsets_trainer, checkpoint_path, tmp_path
):
    (first,), content = read_all_results(tmp_path / "output"), torch.load(checkpoint_path)
    del (
        content["code"],
        content["run"]["code"],
        content["run"]["sources"],
        content["data"]["inputs"],
    )
    torch.save(content, checkpoint_path)
    make_offsets_trainer().train()
    (second,) = read_all_results(tmp_path / "output")
    assert second["auroc"] == first["auroc"]
    assert second["code"] != first["code"]


@pytest.mark.parametrize("release", ["0.2.1", "0.3.0"])
@pytest.mark.parametrize("name", ["utl", "utl+"])
def test_a_run_of_an_earlier_release_resumes_with_the_settings_in_the_error(
    make_trainer, tmp_path, name, release
):
    method, weights = get_method(name), tmp_path / "clip.safetensors"
    save_file(make_clip_state_dict(), weights, metadata={"architecture": "openai"})
    stored = PROJECT_ROOT / "tests/release" / release / "dassl" / method.trainer
    checkpoint_path = find_single_file(
        shutil.copytree(stored, tmp_path / "output" / "run"), "model.pth.tar-3"
    )
    keys = ["MODEL.BACKBONE.NAME", str(weights)]
    config_file = find_method_config(method)
    with pytest.raises(UTLError, match=r"TRAINER\.") as error_info:
        make_trainer(*keys, config_file=config_file).train()
    resumed = make_trainer(
        *keys, *str(error_info.value).rpartition(": ")[2].split(), config_file=config_file
    )
    resumed.train()
    (new,), (old,) = read_all_results(tmp_path / "output"), read_all_results(stored)
    assert new["code"]
    assert new["auroc"] == pytest.approx(old["auroc"], abs=0.1)

    update_checkpoint(
        checkpoint_path, epoch=2
    )  # simulates an interruption, so that the optimizer steps again
    resumed.train()
    assert resumed.start_epoch == 2
    assert read_all_results(tmp_path / "output")[0]["code"] == new["code"]


def test_a_corrupt_newer_or_external_checkpoint_is_rejected_and_unchanged(
    make_offsets_trainer, checkpoint_path
):
    content = checkpoint_path.read_bytes()
    evaluation = make_offsets_trainer()
    start = content.index(torch.load(checkpoint_path)["state_dict"]["offsets"].numpy().tobytes())
    for corrupt in (b"", content[:-200], content[:start] + bytes(64) + content[start + 64 :]):
        checkpoint_path.write_bytes(corrupt)
        for attempt in (evaluation.train, lambda: evaluate_checkpoint(evaluation, checkpoint_path)):
            with pytest.raises(UTLError, match=r"model\.pth\.tar-3.*corrupt"):
                attempt()
        assert checkpoint_path.read_bytes() == corrupt
    torch.save({"state_dict": {}, "epoch": 3}, checkpoint_path)
    with pytest.raises(UTLError, match="format_version"):
        evaluation.train()
    update_checkpoint(checkpoint_path, format_version=99)
    with pytest.raises(NewerFormatError):
        evaluation.train()


def test_a_corrupt_pointer_file_resumes_from_the_highest_epoch(
    make_offsets_trainer, checkpoint_path
):
    checkpoint_path.with_name("checkpoint").write_bytes(b"\xff\0")
    resumed = make_offsets_trainer()
    resumed.train()
    assert resumed.start_epoch == 3
    assert are_state_dicts_equal(
        resumed.model.state_dict(), torch.load(checkpoint_path)["state_dict"]
    )


def test_resuming_from_a_directory_without_a_checkpoint_is_rejected(make_offsets_trainer, tmp_path):
    with pytest.raises(UTLError, match=r"--resume.*mistyped"):
        make_offsets_trainer("RESUME", str(tmp_path / "mistyped")).train()


def test_another_precision_does_not_resume_and_is_marked_on_evaluation(
    make_offsets_trainer, checkpoint_path
):
    run = torch.load(checkpoint_path)["run"]
    update_checkpoint(
        checkpoint_path, run=run | {"settings": run["settings"] | {"MODEL.PRECISION": "bfloat16"}}
    )
    with pytest.raises(UTLError, match=r"MODEL\.PRECISION"):
        make_offsets_trainer().train()
    assert (
        evaluate_checkpoint(make_offsets_trainer(output="later"), checkpoint_path)["settings"][
            "TESTED_IN"
        ]
        == "float32"
    )


def test_per_class_weights_are_rejected_for_other_classes(make_offsets_trainer, checkpoint_path):
    data = torch.load(checkpoint_path)["data"]
    update_checkpoint(checkpoint_path, data=data | {"classes": data["classes"][::-1]})
    with pytest.raises(UTLError, match=r"offsets.*digits split 0"):
        evaluate_checkpoint(make_offsets_trainer(output="later"), checkpoint_path)


@pytest.fixture
def make_external_trainer(make_cfg):
    """Build a trainer that uses Dassl's checkpoint code, wrapped by `CheckpointGuard`."""
    from dassl.engine import TrainerX

    from utl_dassl.external_trainer import CheckpointGuard

    class Linear(TrainerX):
        def build_model(self):
            self.model = torch.nn.Linear(3, self.num_classes)
            optimizer = torch.optim.SGD(self.model.parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            self.register_model("model", self.model, optimizer, scheduler)

        def forward_backward(self, batch):
            return {"loss": 0.0}

        def model_inference(self, images):
            return self.model(images.mean(dim=(2, 3)))

        def load_model(self, directory, epoch=None):
            pass

    def build_trainer(*keys, output="run"):
        small_keys = ["INPUT.SIZE", (8, 8), "DATALOADER.NUM_WORKERS", 0, "OPTIM.MAX_EPOCH", 1]
        trainer = Linear(make_cfg("TRAINER.NAME", "Linear", *small_keys, *keys, output=output))
        CheckpointGuard(trainer)
        return trainer

    return build_trainer


def test_an_external_trainer_resumes_and_loads_only_matching_checkpoints(
    make_external_trainer, tmp_path
):
    directory = tmp_path / "output" / "run"
    for _ in ("trains", "resumes"):
        make_external_trainer().train()
        assert "CHECKPOINT" not in read_all_results(directory)[0]["settings"]
    with pytest.raises(UTLError, match=r"OPTIM\.LR"):
        make_external_trainer("OPTIM.LR", 0.5).train()
    with pytest.raises(UTLError, match=r"DATASET\.SPLIT"):
        make_external_trainer("DATASET.SPLIT", 1, output="later").load_model(str(directory), 1)
    (directory / "origin.json").unlink()
    for _ in ("without origin.json", "and again"):
        make_external_trainer("OPTIM.LR", 0.5).train()
        assert read_all_results(directory)[0]["settings"]["CHECKPOINT"] == "of unknown settings"


def test_a_model_directory_of_another_kind_names_its_loader(
    make_external_trainer, make_trainer, tmp_path
):
    make_trainer(output="utl").train()
    make_external_trainer(output="external").train()
    with pytest.raises(UTLError, match=r"utl\.load_run"):
        make_external_trainer().load_model(str(tmp_path / "output/utl"), 3)
    with pytest.raises(UTLError, match="external Dassl trainer"):
        make_trainer().load_model(str(tmp_path / "output/external"))
    with pytest.raises(UTLError, match=r"Linear.*--eval-only"):
        utl.load_run(tmp_path / "output/external")


def test_a_resumed_run_accumulates_the_saved_cost_or_reports_none(
    make_offsets_trainer, checkpoint_path, tmp_path
):
    cost = torch.load(checkpoint_path)["cost"] | {"train_seconds": 500.0, "peak_megabytes": 1e7}
    for saved, expected in ((cost, [500, 1e7]), (None, [None, None])):
        update_checkpoint(checkpoint_path, cost=saved)
        make_offsets_trainer().train()
        resumed_cost = read_all_results(checkpoint_path.parents[1])[0]["cost"]
        actual = [resumed_cost["train_seconds"], resumed_cost["peak_megabytes"]]
        assert actual == pytest.approx(expected, abs=0.5)


def test_evaluation_with_another_unlabelled_pool_is_rejected(make_offsets_trainer, checkpoint_path):
    code = OFFSETS.replace("    Settings = ", "    uses_unlabelled = True\n    Settings = ")
    evaluation = make_offsets_trainer("DATASET.UNLABELLED", "test", code=code, output="later")
    with pytest.raises(UTLError, match=r"DATASET\.UNLABELLED ''"):
        evaluate_checkpoint(evaluation, checkpoint_path)
