"""The files in configs/, and the defaults that the baselines take from their authors."""

import runpy
from dataclasses import replace

import pytest
import reference_utl
import torch

from tests.conftest import PROJECT_ROOT
from tests.problems import NAMES, make_problem_without_images
from utl.common.errors import UTLError
from utl.methods import get_installed_methods, get_method
from utl.methods.negprompt import NegPrompt, NegPromptSettings
from utl.training.config_values import load_method_settings
from utl.training.optimizers import compute_lr_factor
from utl.training.overrides import build_run_configs


def get_default_config(name):
    return build_run_configs([get_method(name)])[0]


def test_the_config_files_are_what_the_script_writes():
    contents = runpy.run_path(str(PROJECT_ROOT / "scripts" / "write_configs.py"))["contents"]()
    assert {path: path.read_text() for path in PROJECT_ROOT.glob("configs/**/*.yaml")} == contents


@pytest.mark.parametrize("method", get_installed_methods().values())
def test_a_methods_shipped_file_changes_none_of_its_settings(method, backbone):
    (file,) = PROJECT_ROOT.glob(f"configs/trainers/{method.trainer}/vit_b16*.yaml")
    (written,), default = (
        build_run_configs([method], config_file=file),
        get_default_config(method.name),
    )
    assert written.get_result_settings(backbone) == default.get_result_settings(backbone)


def test_negprompt_and_id_like_optimizer_defaults():
    plain_sgd, adamw = (
        get_default_config("negprompt").optimizer,
        get_default_config("id-like").optimizer,
    )
    assert (plain_sgd.lr, plain_sgd.momentum, plain_sgd.weight_decay) == (0.1, 0, 0)
    assert (adamw.name, adamw.lr, adamw.weight_decay) == ("adamw", 0.005, 0.01)
    assert [compute_lr_factor(epoch, 3, adamw, adamw.lr) for epoch in range(3)] == [1, 1, 1]


def test_m_tuning_has_one_group_for_any_number_of_classes(backbone):
    large_problem = replace(
        make_problem_without_images(backbone), class_names=[str(number) for number in range(45)]
    )
    assert get_default_config("m-tuning").create_training_state(large_problem).model.groups == [
        range(45)
    ]


def test_negprompt_starts_from_the_template(backbone):
    model = (
        get_default_config("negprompt")
        .create_training_state(make_problem_without_images(backbone))
        .model
    )
    torch.testing.assert_close(
        model.text_features(), backbone.encode_names(NAMES, "a photo of a {}")
    )
    longer = NegPrompt(backbone, make_problem_without_images(backbone), NegPromptSettings(n_ctx=6))
    assert torch.equal(longer.ctx[2:], model.ctx)
    with pytest.raises(UTLError, match="CTX_INIT"):
        NegPrompt(backbone, make_problem_without_images(backbone), NegPromptSettings(n_ctx=3))


def test_a_negprompt_model_of_0_2_1_keeps_its_prompts(clip, backbone):
    settings = load_method_settings({"TRAINER.OPENNEGPROMPT.N_CTX": 2}, NegPrompt)
    saved = {"ctx": torch.randn(2, 128) / 50, "offsets": torch.zeros(2, 2, 128)}
    model = NegPrompt.build(replace(make_problem_without_images(backbone), saved=saved), settings)
    torch.testing.assert_close(
        model.text_features(), reference_utl.encode_prompts(clip, saved["ctx"], NAMES)
    )
