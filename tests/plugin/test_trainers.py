import runpy
import shutil

import pytest
import torch

from tests.conftest import (
    are_state_dicts_equal,
    find_single_file,
    load_run_state_dict,
    read_all_results,
)
from tests.devices.simulated_gpu import simulate_gpu
from tests.encoders.conftest import dino, hub, siglip  # noqa: F401
from tests.own_methods import BATCH_COUNTER_METHOD, STREAM_METHOD, UNLABELLED_METHOD, write_file
from tests.plugin.conftest import (
    assert_same_run,
    find_method_config,
    get_dassl_directory,
    load_epoch_checkpoint,
)
from tests.synthetic_datasets import make_noise, save_image
from utl.common.errors import UTLError
from utl.learning.basis import Basis
from utl.methods import get_installed_methods, load_method
from utl.methods.base import Stage
from utl.methods.coop import CoOp
from utl.methods.settings import OptimiserSettings
from utl.training.config_values import replace_from_config_values
from utl.training.optimizers import build_optimizer, build_scheduler
from utl.training.overrides import build_default_config


@pytest.mark.parametrize("method", get_installed_methods().values())
def test_bench_and_dassl_give_the_same_weights_and_results(
    run_bench, make_trainer, tmp_path, method
):
    changed = {"INPUT.CROPS": 2, "DATALOADER.TRAIN_X.BATCH_SIZE": 8, "OPTIM.LR": 0.01}
    unused = build_default_config(method).get_unused_keys()
    keys = [value for pair in changed.items() if pair[0] not in unused for value in pair]
    run_bench("--method", method.name, *keys, output="bench")
    plugin = make_trainer(*keys, config_file=find_method_config(method))
    plugin.train()
    assert are_state_dicts_equal(plugin.model.state_dict(), load_run_state_dict(tmp_path / "bench"))
    (bench_result,), (dassl_result,) = (
        read_all_results(tmp_path / "bench"),
        read_all_results(tmp_path / "output"),
    )
    assert_same_run(dassl_result, bench_result)


@pytest.mark.parametrize(
    ("code", "pool"),
    [
        (BATCH_COUNTER_METHOD, ""),
        (STREAM_METHOD, ""),
        (UNLABELLED_METHOD, "test"),
        (UNLABELLED_METHOD, "train"),
    ],
)
def test_stream_adaptation_and_unlabelled_pools_match_utl_bench(
    run_bench, make_cfg, tmp_path, code, pool
):
    from utl_dassl import api

    for index in range(9):
        save_image(tmp_path / "night" / f"{index}.png", make_noise(77, index))
    path = write_file(tmp_path / "custom.py", code)
    keys = ["DATALOADER.TEST.BATCH_SIZE", 30, *(["DATASET.UNLABELLED", pool] if pool else [])]
    run_bench("--method", path, "--outliers", tmp_path / "night", *keys, output="bench")
    method = load_method(path, for_classifier=False)
    keys += ["TRAINER.NAME", method.trainer, "DATASET.OUTLIERS", str(tmp_path / "night")]
    type("Trainer", (api.MethodTrainer,), {"method": method})(make_cfg(*keys)).test()
    bench_result, dassl_result = (
        find_single_file(tmp_path / name, "scores.json") for name in ("bench", "output")
    )
    assert bench_result.read_text() == dassl_result.read_text()
    (bench_result,), (dassl_result,) = (
        read_all_results(tmp_path / "bench"),
        read_all_results(tmp_path / "output"),
    )
    assert (bench_result["settings"], bench_result["inputs"]) == (
        dassl_result["settings"],
        dassl_result["inputs"],
    )


@pytest.mark.usefixtures("siglip", "dino")
def test_a_pair_of_encoders_trains_and_loads_as_in_utl_bench(run_bench, make_trainer, tmp_path):
    pair = ["MODEL.BACKBONE.NAME", "hf-hub:tiny/siglip+timm:tiny/dino"]
    config_file = find_method_config(get_installed_methods()["utl+"])
    run_bench("--method", "utl+", *pair, output="bench")
    make_trainer(*pair, config_file=config_file).train()
    evaluation = make_trainer(*pair, config_file=config_file, output="later")
    evaluation.load_model(str(tmp_path / "output" / "run"))
    evaluation.test()
    for result in read_all_results(tmp_path / "output"):
        assert_same_run(result, read_all_results(tmp_path / "bench")[0])
    with pytest.raises(UTLError, match="hf-hub:tiny/siglip"):
        make_trainer(*pair, output="utl")


class TwoStages(CoOp):
    def __init__(self, *args):
        super().__init__(*args)
        self.shift = self.random_parameter(32)

    def stages(self):
        def compute_shifted_loss(batch):
            return self.loss(batch._replace(features=batch.features + self.shift))

        return [*super().stages(), Stage([self.shift], compute_shifted_loss, epochs=3)]


@pytest.mark.parametrize("stop_epoch", [2, 3, 4])
def test_a_method_of_two_stages_resumes_from_any_epoch(make_cfg, stop_epoch):
    keys = ["TRAINER.NAME", "OpenCoOp", "TRAIN.CHECKPOINT_FREQ", 1]
    cfg = make_cfg(*keys, output="whole")
    from utl_dassl.trainers.open_methods import OpenTrainer

    class Trainer(OpenTrainer):
        method = TwoStages

    uninterrupted = Trainer(cfg)
    initial_shift = uninterrupted.model.shift.clone()
    uninterrupted.train()
    assert not torch.equal(uninterrupted.model.shift, initial_shift)
    interrupted = Trainer(make_cfg(*keys))
    interrupted.max_epoch = stop_epoch
    interrupted.train()
    resumed = Trainer(make_cfg(*keys))
    resumed.train()
    assert resumed.start_epoch == stop_epoch
    assert are_state_dicts_equal(resumed.model.state_dict(), uninterrupted.model.state_dict())


def test_a_checkpoint_is_self_contained(make_trainer, backbone, tmp_path):
    path = tmp_path / "basis.safetensors"
    Basis.from_words(backbone, ["zarf", "dibble", "trellis"], 2, 5).save(path)
    keys = ["BASIS_FILE", str(path), "BASIS_WORDS", 3, "N_UNKNOWN", 2]
    keys[::2] = [f"TRAINER.UTL.{key}" for key in keys[::2]]
    make_trainer(*keys).train()
    path.unlink()
    moved = shutil.move(tmp_path / "output" / "run", tmp_path / "moved")
    assert load_epoch_checkpoint(moved, 3)["state_dict"]["basis"].shape == (2, 5, 128)

    evaluation = make_trainer(output="evaluation")
    evaluation.load_model(str(moved))
    evaluation.test()
    (first,), (second,) = read_all_results(moved), read_all_results(tmp_path / "output")
    assert first | {"files": None, "cost": None} == second | {"files": None, "cost": None}


@pytest.mark.parametrize("name", ["utl+", "negprompt", "m-tuning", "arpl"])
def test_a_loaded_checkpoint_reproduces_the_result(make_trainer, tmp_path, name):
    config_file = find_method_config(get_installed_methods()[name])
    make_trainer(config_file=config_file).train()
    evaluation = make_trainer(output="later", config_file=config_file)
    evaluation.load_model(str(tmp_path / "output" / "run"))
    evaluation.test()
    first, second = read_all_results(tmp_path / "output")
    assert first | {"files": None, "cost": None} == second | {"files": None, "cost": None}


def test_an_early_checkpoint_is_marked_in_the_result(make_trainer, tmp_path):
    make_trainer("TRAIN.CHECKPOINT_FREQ", 1).train()
    evaluation = make_trainer(output="early")
    evaluation.load_model(str(tmp_path / "output" / "run"), epoch=2)
    evaluation.test()
    assert read_all_results(tmp_path / "output")[0]["settings"]["CHECKPOINT"] == "model.pth.tar-2"


def test_mismatched_checkpoints_are_rejected(make_trainer, other_weights_file, tmp_path):
    make_trainer().train()
    directory = str(tmp_path / "output" / "run")
    for keys, pattern in [
        (["MODEL.BACKBONE.NAME", str(other_weights_file)], "--backbone"),
        (["TRAINER.NAME", "OpenCoOp"], "utl.*--trainer.*coop"),
        (["DATASET.SPLIT", 1], r"DATASET\.SPLIT"),
    ]:
        with pytest.raises(UTLError, match=pattern):
            make_trainer(*keys, output="other").load_model(directory)
    with pytest.raises(UTLError, match="--model-dir"):
        make_trainer().load_model("")
    with pytest.raises(UTLError, match=r"model\.pth\.tar-7"):
        make_trainer().load_model(directory, epoch=7)
    with pytest.raises(UTLError, match=r"OPTIM\.LR.*split 0 seed 1"):
        make_trainer("OPTIM.LR", 0.1, "SEED", 2).train()


def test_best_val_without_a_validation_set_is_rejected(make_trainer):
    with pytest.raises(UTLError, match="FINAL_MODEL best_val"):
        make_trainer("TEST.FINAL_MODEL", "best_val")


@pytest.mark.parametrize("name", ["utl+", "prototypes"])
def test_a_method_runs_on_the_simulated_gpu(make_trainer, tmp_path, name):
    config_file = find_method_config(get_installed_methods()[name])
    with simulate_gpu() as gpu:
        for _ in ("trains", "resumes"):
            make_trainer("USE_CUDA", True, "MODEL.DEVICE", "cuda", config_file=config_file).train()
    assert not gpu.violations
    assert read_all_results(tmp_path / "output")[0]["notes"]["device"] == "cuda"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("recount", [True, False])
@pytest.mark.parametrize(
    ("warmup", "warmup_type"), [(-1, "linear"), (1, "constant"), (3, "linear")]
)
@pytest.mark.parametrize(
    ("schedule", "steps"), [("cosine", (-1,)), ("single_step", (4,)), ("multi_step", (2, 7))]
)
def test_schedules_equal_dassls(
    make_cfg, monkeypatch, recount, warmup, warmup_type, schedule, steps
):
    # A new copy of the module, as the plugin patches the imported one.
    path = get_dassl_directory() / "dassl/optim/lr_scheduler.py"
    build_lr_scheduler = runpy.run_path(str(path))["build_lr_scheduler"]
    base = torch.optim.lr_scheduler.LRScheduler
    original_init = base.__init__  # Dassl passes `verbose`, which PyTorch has dropped
    monkeypatch.setattr(base, "__init__", lambda self, o, last=-1, *_: original_init(self, o, last))
    keys = make_cfg().OPTIM.clone()
    keys.update(MAX_EPOCH=12, WARMUP_EPOCH=warmup, WARMUP_TYPE=warmup_type, WARMUP_RECOUNT=recount)
    keys.update(LR_SCHEDULER=schedule, STEPSIZE=steps)
    settings = replace_from_config_values(OptimiserSettings(), keys, "")
    learning_rates = {build_lr_scheduler: [], build_scheduler: []}
    for build, history in learning_rates.items():
        optimizer = build_optimizer([torch.nn.Parameter(torch.ones(1))], settings)
        scheduler = build(optimizer, settings if build is build_scheduler else keys)
        for _ in range(12):
            history.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
    assert learning_rates[build_scheduler] == pytest.approx(learning_rates[build_lr_scheduler])
