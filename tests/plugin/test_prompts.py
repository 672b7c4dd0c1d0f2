"""Copies of methods as trainers, and prompts that move between UTL and CoOp's own code."""

import sys
from dataclasses import replace

import pytest
import torch

import utl
from tests.conftest import (
    are_state_dicts_equal,
    find_single_file,
    get_small_overrides,
    invoke_cli,
    load_run_state_dict,
    read_all_results,
)
from tests.experiments.test_load_run import assert_reproduces_scores
from tests.methods.test_context_init import build_model, make_context, write_coop_checkpoint
from tests.own_methods import ENTROPY_UTL, write_file
from tests.plugin.conftest import EXTERNAL_TRAINER_KEYS, PROJECT, run_python
from tests.plugin.test_checkouts import get_launcher_args
from tests.problems import make_problem_without_images
from utl.common.dynamic_import import import_sources
from utl.common.errors import UTLError
from utl.experiments.tables.row_labels import get_overrides
from utl.learning.heads import HEAD_CLASSES
from utl.methods import get_installed_methods
from utl.methods.coop import CoOp, CoOpSettings

NAMES = ["cat", "pickup_truck", "crane (bird)", "axolotl"]
# Runs in CoOp's directory. Saves the context, the text features and their gradient for each case.
COOP_REFERENCE = f"""
import itertools, sys
import torch
from safetensors.torch import load_file
from yacs.config import CfgNode
from clip.model import build_model
from trainers.coop import PromptLearner, TextEncoder

clip_model = build_model(load_file(sys.argv[1])).float()
cases = []
initializations = [("", False), ("", True), ("a_photo_of", False)]
for (words, csc), position in itertools.product(initializations, ["end", "middle", "front"]):
    keys = dict(N_CTX=5, CTX_INIT=words, CSC=csc, CLASS_TOKEN_POSITION=position)
    cfg = CfgNode(dict(TRAINER=dict(COOP=keys), INPUT=dict(SIZE=(32, 32))))
    learner = PromptLearner(cfg, {NAMES}, clip_model)
    features = TextEncoder(clip_model)(learner(), learner.tokenized_prompts)
    features = torch.nn.functional.normalize(features)
    features[:, 0].sum().backward()
    path = f"case{{len(cases)}}.pth.tar"
    torch.save(dict(state_dict=learner.state_dict()), path)
    cases.append((words or path, csc, position, features.detach(), learner.ctx.grad))
torch.save(cases, "cases.pt")
"""


def test_coops_options_give_the_features_and_gradients_of_its_own_code(
    coop, backbone, weights_file, monkeypatch
):
    run_python("-c", COOP_REFERENCE, weights_file, cwd=coop)
    monkeypatch.chdir(coop)
    problem = replace(make_problem_without_images(backbone), class_names=NAMES)
    cases = torch.load("cases.pt")
    assert len(cases) == 9
    for ctx_init, csc, position, expected_features, expected_gradient in cases:
        settings = CoOpSettings(ctx_init=ctx_init, csc=csc, class_token_position=position)
        model = CoOp.build(problem, settings)
        features = model.text_features()
        features[:, 0].sum().backward()
        torch.testing.assert_close(features, expected_features, atol=1e-5, rtol=0)
        torch.testing.assert_close(model.ctx.grad, expected_gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.usefixtures("restore_added_methods")
@pytest.mark.parametrize("original", get_installed_methods().values())
def test_an_unedited_copy_is_a_trainer_with_the_originals_results(
    make_trainer, run_bench, tmp_path, original
):
    from utl_dassl import api

    path = tmp_path / "method_copy.py"
    invoke_cli("new", f"copied-{original.name}", "--from", original.name, "-o", path)
    (copy,) = api.add_methods(str(path))
    keys = [
        str(argument).replace(f".{original.trainer.upper()}.", f".{copy.trainer.upper()}.")
        for argument in get_small_overrides(original.name)
    ]
    config_file = write_file(tmp_path / "copy.yaml", f"TRAINER: {{NAME: {copy.trainer}}}")
    trainer = make_trainer(*keys, config_file=config_file)
    trainer.train()
    run_bench("--method", original.name, output="bench")
    assert are_state_dicts_equal(
        trainer.model.state_dict(), load_run_state_dict(tmp_path / "bench")
    )
    (actual,), (expected,) = (read_all_results(tmp_path / name) for name in ("output", "bench"))
    assert (actual["method"], actual["by_score"]) == (copy.name, expected["by_score"])


@pytest.mark.usefixtures("restore_added_methods")
def test_dassl_prints_a_named_loss_term(make_trainer, tmp_path, capsys):
    from utl_dassl import api

    api.add_methods(write_file(tmp_path / "entropy_utl.py", ENTROPY_UTL))
    make_trainer("TRAINER.NAME", "OpenEntropyUTL", "TRAINER.OPENENTROPYUTL.BASIS", "none").train()
    assert capsys.readouterr().out.count(") entropy ") == 3


def test_load_run_reads_a_dassl_run_and_each_of_its_checkpoints(make_trainer, tmp_path):
    make_trainer("TRAIN.CHECKPOINT_FREQ", 1).train()
    directory = tmp_path / "output/run"
    final = utl.load_run(directory)
    assert_reproduces_scores(final, directory)
    first, last = (
        utl.load_run(directory / f"prompt_learner/model.pth.tar-{epoch}") for epoch in (1, 3)
    )
    assert not are_state_dicts_equal(first.state_dict(), final.state_dict())
    (directory / "results.json").unlink()
    for model in (last, utl.load_run(directory), utl.load_run(directory / "prompt_learner")):
        assert are_state_dicts_equal(model.state_dict(), final.state_dict())


def test_a_checkpoint_of_open_coop_is_a_ctx_init(make_trainer, tmp_path):
    trainer = make_trainer("TRAINER.NAME", "OpenCoOp")
    trainer.train()
    path = str(find_single_file(tmp_path, "model.pth.tar-3"))
    model = build_model(trainer.model.backbone, "coop", ctx_init=path)
    assert torch.equal(model.ctx, trainer.model.ctx)


def test_class_specific_contexts_are_not_evaluated_on_other_classes(make_trainer, tmp_path):
    def build_trainer(class_names, output):
        known = write_file(tmp_path / f"{output}.txt", "\n".join(class_names))
        keys = ["TRAINER.NAME", "OpenCoOp", "TRAINER.OPENCOOP.CSC", True, "DATASET.KNOWN", known]
        return make_trainer(*keys, output=output)

    build_trainer(["one", "two"], "run").train()
    with pytest.raises(UTLError, match="per-class parameters"):
        build_trainer(["one", "two", "three"], "later").load_model(str(tmp_path / "output/run"))


def test_an_edited_trainers_utl_py_is_never_ignored(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py")])
    path = tmp_path / "trainers/utl.py"
    trainer_source = (PROJECT / "trainers/utl.py").read_text()
    write_file(path, trainer_source)
    make_trainer()  # an unedited copy need not be imported
    model_source = (PROJECT / "utl/methods/utl.py").read_text()
    for source in (f"{trainer_source}    max_epoch = 1\n", model_source):
        write_file(path, source)
        with pytest.raises(UTLError, match=r"import trainers\.utl"):
            make_trainer()

    monkeypatch.setitem(HEAD_CLASSES, "utl", HEAD_CLASSES["utl"])  # the import replaces it
    import_sources([str(path)])
    with pytest.raises(UTLError, match=r"(?s)--trainer \S*trainers/utl\.py.*utl new"):
        make_trainer()


def test_a_foreign_checkpoint_is_evaluated_with_no_training_settings(
    coop, clip, make_flags, tmp_path
):
    directory = tmp_path / "foreign"
    (directory / "prompt_learner").mkdir(parents=True)
    write_coop_checkpoint(directory / "prompt_learner/model.pth.tar-5", clip, make_context(16))
    options = ["--trainer", "CoOp", "--eval-only", "--model-dir", directory, "--load-epoch", 5]
    flags = make_flags(*EXTERNAL_TRAINER_KEYS, options=options)
    run_python(*get_launcher_args(coop), *flags, cwd=coop)
    (result,) = read_all_results(tmp_path / "output")
    assert get_overrides(result) == {"CHECKPOINT": "of unknown settings"}
    assert not [key for key in result["settings"] if key.startswith("OPTIM.")]
    assert result["augmentation"] == "unknown"
