import dataclasses

import numpy as np
import pytest
import torch

from utl.common.errors import UTLError
from utl.methods import get_installed_methods, get_method
from utl.training.config_keys import CONFIG_KEYS, Scope, get_key_fields, select_keys
from utl.training.overrides import build_run_configs


@pytest.fixture
def build_configs(tmp_path):
    def build_from_text(methods, arguments="", text=None, **options):
        file = None if text is None else tmp_path / "my.yaml"
        if file:
            file.write_text(text)
        method_classes = [get_method(name) for name in methods.split()]
        return build_run_configs(method_classes, arguments.split(), file, **options)

    return build_from_text


@pytest.mark.parametrize("name", get_installed_methods())
@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "OPTIM:\n  # LR: 0.1\n"])
def test_empty_config_file_changes_nothing(build_configs, name, text):
    assert build_configs(name, text=text) == build_configs(name)


def test_config_file_overrides_the_method_defaults(build_configs):
    (default,) = build_configs("negprompt")
    (changed,) = build_configs("negprompt", text="OPTIM: {LR: 1e-3}")
    assert default.optimizer.max_epoch != build_configs("utl")[0].optimizer.max_epoch
    assert changed.optimizer == dataclasses.replace(default.optimizer, lr=0.001)
    assert build_configs("utl", "optim.lr 2 OPTIM.LR 3", "OPTIM: {LR: 1}")[0].optimizer.lr == 3


def test_defaults_match_the_paper(build_configs):
    (config,) = build_configs("utl")
    optimizer = config.optimizer
    assert (optimizer.name, optimizer.lr, optimizer.max_epoch) == ("sgd", 0.002, 50)
    assert (optimizer.warmup_epoch, optimizer.warmup_cons_lr, config.batch_size) == (1, 1e-5, 32)
    large = build_configs("utl mcm", benchmark="imagenet200")
    assert (large[0].settings.n_unknown, [r.score_rule for r in large]) == (5, ["mls", "mcm"])


@pytest.mark.parametrize(
    "text",
    [
        "OPTIM:\n  LR: 0.5\nINPUT:\n  CROPS: 2\nOPTIM:\n  MAX_EPOCH: 7\n",
        "\ufeffoptim:\r\n  lr: '5e-1'\r\n  max_epoch: 7 # epochs\r\ninput.crops: 2\r\n",
        "OPTIM: {<<: {LR: .5}, MAX_EPOCH: 7, LR: .5}\nINPUT: {CROPS: 2}\nTRAINER: {NAME: UTL}",
    ],
)
def test_equivalent_yaml_spellings_give_the_same_config(build_configs, text):
    assert build_configs("coop", text=text) == build_configs(
        "coop", "OPTIM.LR .5 OPTIM.MAX_EPOCH 7 INPUT.CROPS 2"
    )


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ("SEED: 7", "SEED .*--seed"),
        ("DATASET: {SPLIT: 2}", "DATASET.SPLIT .*--split"),
        ("DATASET: {NUM_SHOTS: 2}", "DATASET.NUM_SHOTS .* SHOTS"),
        ("OUTPUT_DIR: elsewhere", "OUTPUT_DIR .*--output"),
        ("TRAINER: {NAME: OpenCoOp}", "TRAINER.NAME .*OpenCoOp.*--method"),
        ("TRAINER: {OPENCOOP: {N_CTX: 4}}", r"OPENCOOP\.N_CTX .*TRAINER\.UTL\.N_CTX\?"),
        ("OPTIM:\n  LR: 0.1\n  LR: 0.2", "OPTIM.LR .*0.1 .*0.2"),
        ("OPTIM: {LR: 0.1}\noptim.lr: 0.2", "OPTIM.LR .*0.1 .*0.2"),
        ("OPTIM: {MAX_EPOCH: 010}", "OPTIM.MAX_EPOCH .*'010'"),
        ("OPTIM:\n  MAX_EPOCH: 1:30", "OPTIM.MAX_EPOCH .*'1:30'"),
        ("OPTIM:\n  LR: 0,1", "OPTIM.LR .*'0,1'"),
        ("OPTIM:\n  LR:", "OPTIM.LR .*empty"),
        ("OPTIM:\nLR: 0.1", "'LR'"),
        ("OPTIM: {LR: 0.1}\n---\nOPTIM: {LR: 0.2}", r"my\.yaml"),
        ("INPUT: {CROPS: 2, RRCROP_SCALE: [small, 1]}", "INPUT.RRCROP_SCALE .*'small'"),
        ("TEST: {EVALUATOR: Classification}", "TEST.EVALUATOR .*OpenSet.*Classification"),
    ],
)
def test_invalid_config_file_is_rejected(build_configs, text, error_pattern):
    with pytest.raises(UTLError, match=error_pattern):
        build_configs("utl", text=text)


@pytest.mark.parametrize(
    ("methods", "arguments", "error_pattern"),
    [
        ("utl+", "TRAINER.UTL.SMOOTHING 0.5", r"TRAINER\.OPENUTLPLUS\.SMOOTHING\?"),
        ("clip coop", "TRAINER.UTL.SMOOTHING 0.5", "UTL.SMOOTHING .*TRAINER.OPENCOOP.N_CTX"),
        ("clip prototypes", "OPTIM.LR 0.1", "OPTIM.LR .*prototypes"),
        ("utl+", "MODEL.BACKBONE.NAME DINOv2-S/14 OPTIM.LR 0.1", "OPTIM.LR .*DINOv2-S/14"),
        ("prototypes+", "INPUT.CROPS 4", r"INPUT.CROPS .*prototypes\+"),
        ("utl", "INPUT.RRCROP_SCALE (0.5,1)", "INPUT.RRCROP_SCALE .*INPUT.CROPS"),
        ("utl", "INPUT.SIZE (336,336)", "INPUT.SIZE .*224.*336"),
        ("id-like", "INPUT.CROPS 4", "INPUT.CROPS .*TRAINER.OPENIDLIKE.CROPS"),
        ("mcm", "TEST.SCORE mls", "TEST.SCORE .*mcm.*mls"),
        ("utl", "OPTIM.LR", "OPTIM.LR .*KEY VALUE"),
        ("utl", "TRAINER.UTL.BASIS OPTIM.LR 1", "TRAINER.UTL.BASIS .*KEY VALUE"),
        ("utl", "OPTIM.LRR 1", r"'OPTIM.LRR'.*OPTIM\.LR\?"),
    ],
)
def test_key_without_effect_is_rejected(build_configs, methods, arguments, error_pattern):
    with pytest.raises(UTLError, match=error_pattern):
        build_configs(methods, arguments)


def test_every_config_field_has_one_key_in_the_table(build_configs):
    (config,) = build_configs("utl")
    nested_values = (config.method, config.settings, config.optimizer)
    field_names = [
        field.name
        for field in dataclasses.fields(config)
        if getattr(config, field.name) not in nested_values
    ]
    assert sorted(get_key_fields().values()) == sorted(field_names)


@pytest.mark.parametrize("key", select_keys(scope=Scope.ARGUMENT))
def test_key_that_an_argument_sets_is_rejected_with_that_argument(build_configs, key):
    with pytest.raises(UTLError, match=f"{key} .*{CONFIG_KEYS[key].argument}"):
        build_configs("utl", f"{key} 1")


def test_key_applies_only_to_methods_that_read_it(build_configs):
    clip, utl = build_configs("clip utl", "OPTIM.LR 0.5 TRAINER.UTL.N_CTX 2 OPTIM.MAX_EPOCH 2")
    assert (utl.optimizer.lr, utl.settings.n_ctx) == (0.5, 2)
    assert [clip] == build_configs("clip") == build_configs("clip", "OPTIM.MAX_EPOCH 2")


def test_sweep_omits_duplicate_configs(build_configs):
    actual = build_configs(
        "clip utl", sweep=[{"OPTIM.LR": text} for text in ("0.1", "1e-1", "0.2")]
    )
    assert [config.method.name for config in actual] == ["clip", "utl", "utl"]
    assert [config.optimizer.lr for config in actual[1:]] == [0.1, 0.2]


def test_typed_values_are_coerced_to_builtin_types(tmp_path):
    keys = {"OPTIM.LR": np.float32(0.5), "OPTIM.MAX_EPOCH": np.int64(3), "OPTIM.STEPSIZE": [2, 3]}
    keys |= {"MODEL.DEVICE": torch.device("cpu"), "TRAINER.OPENNEGPROMPT.CTX_INIT": "1"}
    (config,) = build_run_configs([get_method("negprompt")], keys)
    actual = [config.keys[key] for key in keys]
    assert actual == [0.5, 3, (2, 3), "cpu", "1"]
    assert list(map(type, actual)) == [float, int, tuple, str, str]
    for invalid_value in (2.5, True, None, [3]):
        with pytest.raises(UTLError, match=r"OPTIM\.MAX_EPOCH .*50"):
            build_run_configs([get_method("utl")], {"OPTIM.MAX_EPOCH": invalid_value})


@pytest.mark.parametrize(
    "arguments",
    [
        "OPTIM.SGD_NESTEROV true OPTIM.MOMENTUM 0",
        "OPTIM.NAME adam OPTIM.ADAM_BETA1 1",
        "OPTIM.WARMUP_TYPE cubic",
        "OPTIM.LR 0",
    ],
)
def test_invalid_optimizer_settings_are_rejected(build_configs, arguments):
    with pytest.raises(UTLError, match="OPTIM"):
        build_configs("utl", arguments)
