"""`utl.load_run`, and the errors of loaders that get the wrong kind of file."""

import json
import shutil

import numpy as np
import pytest
import torch

import utl
from tests.conftest import assert_cli_error, find_single_file, invoke_cli
from tests.methods.test_context_init import make_context, write_coop_checkpoint
from tests.own_methods import LOAD_RUN, OFFSETS, write_file
from tests.synthetic_datasets import make_noise, save_image
from tests.user_modules import unload_user_modules
from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.serialization import MODEL_FORMAT
from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, identify_file
from utl.data.benchmarks import BENCHMARKS
from utl.experiments.dassl_checkpoints import load_checkpoint
from utl.experiments.explaining import stored_run
from utl.experiments.inference_loop import predict_task
from utl.learning.basis import Basis
from utl.methods import get_installed_methods
from utl.methods.context_init import check_context_init


def assert_reproduces_scores(model, directory):
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [4], [1])
    assert model.class_names == list(task.class_names)
    extractor = FeatureExtractor(model.backbone, model.patches)
    actual = predict_task(model, task, extractor, model.default_test_batch_size).scores
    expected = json.loads(find_single_file(directory, "scores.json").read_text())["scores"]
    for rule in model.score_rules:
        np.testing.assert_allclose(actual[rule], expected[rule], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method_name", get_installed_methods())
def test_a_loaded_method_reproduces_the_scores_of_its_run(run_bench, tmp_path, method_name):
    run_bench("--method", method_name)
    assert_reproduces_scores(utl.load_run(tmp_path / "output"), tmp_path / "output")


def test_the_manuals_example_plots_a_run(run_bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["soup", "pie", "rice", "salad"]):
        for index in range(10):
            save_image(
                tmp_path / "food" / name / f"{index}.jpg", make_noise(number, index, size=16)
            )
    run_bench(dataset="food", shots=2)
    variables = {}
    exec(LOAD_RUN, variables)
    assert variables["points"].shape == (40 + len(variables["model"].class_names) + 1, 2)
    assert (tmp_path / "tsne.pdf").read_bytes().startswith(b"%PDF")


def test_a_run_loads_without_its_images_and_with_moved_weights(run_bench, weights_file, tmp_path):
    weights = shutil.copy(weights_file, tmp_path / "before.safetensors")
    for number, name in enumerate(["soup", "pie", "rice"]):
        for index in range(6):
            save_image(
                tmp_path / "food" / name / f"{index}.png", make_noise(number, index, size=16)
            )
    run_bench("--method", "coop", "--backbone", weights, dataset=tmp_path / "food", shots=2)
    shutil.rmtree(tmp_path / "food")
    moved = weights.rename(tmp_path / "after.safetensors")
    model = utl.load_run(str(find_single_file(tmp_path, "model.safetensors")), backbone=moved)
    assert model.text_features().numpy().shape == (len(model.class_names), 32)


def test_a_user_method_is_passed_and_an_edit_is_reported(run_bench, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(stored_run.logger, "warning", lambda _, name: warnings.append(name))
    path = tmp_path / "offsets.py"
    run_bench("--method", write_file(path, OFFSETS))
    with pytest.raises(UTLError, match=r"offsets.*method="):
        utl.load_run(tmp_path / "output")
    assert_reproduces_scores(utl.load_run(tmp_path / "output", method=path), tmp_path / "output")
    assert warnings == []

    unload_user_modules(tmp_path)
    utl.load_run(tmp_path / "output", method=write_file(path, f"{OFFSETS}# edited\n"))
    assert warnings == [path.as_posix()]
    unload_user_modules(tmp_path)
    write_file(path, OFFSETS.replace("self.offsets", "self.shifts"))
    with pytest.raises(UTLError, match="shifts"):
        utl.load_run(tmp_path / "output", method=path)


def test_each_loader_names_the_right_one_for_another_kind_of_file(
    clip, backbone, weights_file, run_bench, tmp_path
):
    run_bench("--method", "coop")
    run_model = find_single_file(tmp_path / "output", "model.safetensors")
    files = {
        FileKind.RUN_MODEL: run_model,
        FileKind.BENCH_RUN: run_model.parent,
        FileKind.ENCODER_WEIGHTS: weights_file,
        FileKind.CLASSIFIER: tmp_path / "a.utl",
        FileKind.BASIS: tmp_path / "basis.safetensors",
        FileKind.CHECKPOINT: tmp_path / "model.pth.tar-1",
        FileKind.COOP_CHECKPOINT: tmp_path / "model.pth.tar-2",
        FileKind.EXTERNAL_CHECKPOINT: tmp_path / "model.pth.tar-3",
        FileKind.ONNX: tmp_path / "a.onnx",
    }
    MODEL_FORMAT.write_tensors(files[FileKind.CLASSIFIER], {}, {"kind": "classifier", "model": {}})
    Basis.from_words(backbone, ["cat", "dog"], 1, 2).save(files[FileKind.BASIS])
    torch.save({"format_version": 1, "state_dict": {}}, files[FileKind.CHECKPOINT])
    write_coop_checkpoint(files[FileKind.COOP_CHECKPOINT], clip, make_context(4))
    torch.save({"state_dict": {}, "scheduler": None}, files[FileKind.EXTERNAL_CHECKPOINT])
    files[FileKind.ONNX].write_bytes(b"\x08\x0a")
    assert {identify_file(path): path for path in files.values()} == files
    assert files.keys() == set(FileKind)

    run_kinds = {FileKind.RUN_MODEL, FileKind.BENCH_RUN, FileKind.CHECKPOINT}
    loaders = [
        (utl.load_run, run_kinds),
        (utl.OpenSetClassifier.load, {FileKind.CLASSIFIER}),
        (lambda path: Basis.load(path, "tiny"), {FileKind.BASIS}),
        (load_checkpoint, {FileKind.CHECKPOINT, FileKind.BENCH_RUN}),
        (lambda path: check_context_init(str(path)), {*run_kinds, FileKind.COOP_CHECKPOINT}),
    ]
    for load, accepted_kinds in loaders:
        for kind in files.keys() - accepted_kinds:
            with pytest.raises(UTLError) as error:
                load(files[kind])
            assert kind.usage in str(error.value)
    assert_cli_error(invoke_cli("predict", run_model, tmp_path), "utl.load_run")
    assert_cli_error(invoke_cli("explain", files[FileKind.CLASSIFIER]), "utl predict")
    with pytest.raises(UTLError, match=r"utl\.load_run"):
        load_checkpoint(run_model.parent / "prompt_learner/checkpoint")
