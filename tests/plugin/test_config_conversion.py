import pytest

from tests.own_methods import write_file
from tests.plugin.conftest import find_method_config
from utl.common.errors import UTLError
from utl.methods import get_method
from utl.training import overrides as bench_keys
from utl.training.yaml_loader import get_shipped_config_path


@pytest.fixture
def make_run_config(make_cfg, tmp_path):
    """Return the run config for a config file with the content `text`, and for `keys`."""
    from utl_dassl.config_conversion import build_run_config

    def convert_keys(name, *keys, text=""):
        method = get_method(name)
        path = write_file(tmp_path / "my.yaml", f"TRAINER:\n  NAME: {method.trainer}\n{text}")
        return build_run_config(make_cfg(*keys, config_file=path), method)

    return convert_keys


def test_an_omitted_key_has_the_methods_default_and_not_dassls(make_run_config):
    (expected,) = bench_keys.build_run_configs([get_method("negprompt")], ["OPTIM.MAX_EPOCH", "3"])
    assert make_run_config("negprompt").optimizer == expected.optimizer
    assert make_run_config("utl").optimizer.name == "sgd"


def test_a_key_set_to_dassls_default_is_applied(make_run_config):
    optimizer = make_run_config("utl", "OPTIM.LR", 0.0003, text="OPTIM: {NAME: adam}").optimizer
    assert (optimizer.name, optimizer.lr, optimizer.lr_scheduler) == ("adam", 0.0003, "cosine")


@pytest.mark.parametrize(
    ("name", "keys", "pattern"),
    [
        ("utl+", ["TRAINER.UTL.SMOOTHING", 0.5], r"TRAINER\.OPENUTLPLUS\.SMOOTHING"),
        ("clip", ["TRAINER.UTL.SMOOTHING", 0.5], r"TRAINER\.UTL\.SMOOTHING"),
        ("utl", ["TRAINER.FIXMATCH.WEIGHT_U", 2.0, "TRAINER.OPENCOOP.N_CTX", 4], r"UTL\.N_CTX"),
        ("clip", ["OPTIM.LR", 0.1], r"OPTIM\.LR"),
        ("utl", ["INPUT.INTERPOLATION", "nearest"], r"INPUT\.INTERPOLATION"),
        ("utl", ["INPUT.TRANSFORMS", ["colorjitter"]], r"INPUT\.TRANSFORMS"),
        ("utl", ["INPUT.NO_TRANSFORM", True, "INPUT.CROPS", 2], "NO_TRANSFORM.*CROPS.*2"),
        ("utl", ["DATALOADER.K_TRANSFORMS", 2], "K_TRANSFORMS.*2.*UTL"),
        ("utl", ["MODEL.INIT_WEIGHTS", "start.pt"], "INIT_WEIGHTS.*start.pt"),
        ("utl", ["MODEL.DEVICE", "cuda"], "DEVICE.*cuda.*USE_CUDA"),
    ],
)
def test_a_key_without_effect_is_rejected(make_run_config, name, keys, pattern):
    with pytest.raises(UTLError, match=pattern):
        make_run_config(name, *keys)


def test_an_assignment_is_recorded_without_patching_yacs(make_cfg):
    from yacs.config import CfgNode

    from utl_dassl.config_conversion import build_run_config

    cfg = make_cfg("TRAINER.NAME", "OpenNegPrompt").clone()
    cfg.defrost()
    cfg.TRAINER.FORK = CfgNode({"DEPTH": 1})
    cfg.merge_from_other_cfg(CfgNode({"TRAINER": {"FORK": {"DEPTH": 1}}}))
    cfg.OPTIM.WEIGHT_DECAY = 5e-4  # Dassl's default, and not this method's
    assert build_run_config(cfg, get_method("negprompt")).optimizer.weight_decay == 5e-4
    assert "__setitem__" not in vars(CfgNode)


def test_keys_of_several_trainers_apply_to_each(make_run_config):
    keys = ["TRAINER.UTL.N_CTX", 2, "TRAINER.OPENCOOP.N_CTX", 4, "INPUT.TRANSFORMS", ["normalize"]]
    assert [make_run_config(name, *keys).settings.n_ctx for name in ("utl", "coop")] == [2, 4]


@pytest.mark.parametrize(("name", "rule"), [("utl+", "sum"), ("coop", "mls")])
def test_a_benchmark_config_file_is_valid_for_any_trainer(make_cfg, name, rule):
    from utl_dassl.config_conversion import build_run_config

    method = get_method(name)
    cfg = make_cfg(config_file=find_method_config(method))
    cfg.merge_from_file(get_shipped_config_path("datasets/imagenet200.yaml"))
    assert build_run_config(cfg.clone(), method).score_rule == rule


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("OPTIM: {LR: 0.1}\nOPTIM: {MAX_EPOCH: 2}", r"OPTIM\.LR"),
        ("OPTIM:\n  LR: 0.1\n  LR: 0.2", r"OPTIM\.LR"),
    ],
)
def test_a_duplicate_key_or_block_is_rejected(make_run_config, text, pattern):
    with pytest.raises(UTLError, match=pattern):
        make_run_config("utl", text=text)


def test_input_size_must_match_the_backbone(make_trainer):
    assert make_trainer("TRAINER.NAME", "OpenCLIP", "INPUT.SIZE", (32, 32)).feature_extractor
    with pytest.raises(UTLError, match=r"INPUT\.SIZE.*336.*\(32, 32\)"):
        make_trainer("TRAINER.NAME", "OpenCLIP", "INPUT.SIZE", (336, 336))


def test_an_external_trainer_rejects_the_keys_of_its_reimplementation(make_cfg):
    from utl_dassl.config_conversion import check_external_trainer_keys

    with pytest.raises(UTLError, match=r"TRAINER\.COOP\.N_CTX"):
        check_external_trainer_keys(make_cfg("TRAINER.NAME", "CoOp", "TRAINER.OPENCOOP.N_CTX", 4))
