"""Sweeps over keys."""

from pathlib import Path

import pytest

from tests.conftest import assert_cli_error, invoke_cli, read_all_results
from tests.experiments.synthetic_results import write_user_method
from utl.data.benchmarks import BENCHMARKS
from utl.experiments.experiment import make_experiments

SMOOTHING = "TRAINER.UTL.SMOOTHING"
LEARNING_RATE = "OPTIM.LR"


def test_sweeps_form_a_grid_and_keep_tuples_intact():
    sweeps = ["optim.lr=1e-3, 2e-3", "INPUT.RRCROP_SCALE=(0.1, 1.0),(0.5,1.0)"]
    experiments = make_experiments(["coop"], "digits", ["INPUT.CROPS", "2"], sweeps=sweeps)
    assert [
        (experiment.run_config.optimizer.lr, experiment.run_config.crop_scale)
        for experiment in experiments
    ] == [(rate, scale) for rate in (1e-3, 2e-3) for scale in ((0.1, 1), (0.5, 1))]


@pytest.mark.parametrize(
    ("arguments", "expected_terms"),
    [
        (["--sweep", LEARNING_RATE], ["--sweep", f"'{LEARNING_RATE}'"]),
        (["--sweep", f"{LEARNING_RATE}=1,,2"], ["--sweep", "1,,2"]),
        (["--sweep", f"{LEARNING_RATE}=1,2", LEARNING_RATE, 3], ["--sweep", LEARNING_RATE]),
        (["--sweep", f"{LEARNING_RATE}=1,fast"], [LEARNING_RATE, "'fast'"]),
        (["--sweep", f"{SMOOTHING}=0.1,-1"], ["SMOOTHING", "-1"]),
        (["--sweep", "SEED=1,2"], ["SEED", "--seed"]),
        (["--sweep", "DATALOADER.NUM_WORKERS=1,2"], ["--sweep", "DATALOADER.NUM_WORKERS"]),
        (["--sweep", "TRAINER.OPENCOOP.N_CTX=1,2"], ["TRAINER.OPENCOOP.N_CTX"]),
    ],
)
def test_invalid_sweep_is_rejected_before_any_run(run_bench, arguments, expected_terms):
    cli_result = run_bench(*arguments)
    assert_cli_error(cli_result, *expected_terms)
    assert "Loading" not in cli_result.stderr


def test_method_that_ignores_the_swept_key_runs_once(run_bench, tmp_path):
    methods = ["--method", write_user_method(tmp_path / "lab"), "--method", "prototypes"]
    run_bench(*methods, "--sweep", "TRAINER.MEANS.SCALE=1,10,100")
    output = tmp_path / "output"
    plot = tmp_path / "scale.svg"
    assert sorted(r["method"] for r in read_all_results(output)) == [*["means"] * 3, "prototypes"]
    invoke_cli("compare", output, "--plot", plot, "--x", "scale")
    assert all(text in plot.read_text() for text in ("<!-- scale -->", "prototypes"))
    assert_cli_error(
        invoke_cli("compare", output, "--plot", plot, "--x", "size"), "TRAINER.MEANS.SCALE"
    )


def test_diverging_value_fails_only_its_runs(run_bench, tmp_path):
    cli_result = run_bench(
        "--method", "coop", "--sweep", f"{LEARNING_RATE}=0.002,1e30,0.02", splits=(0, 1)
    )
    assert_cli_error(cli_result, "2 of 6", "OPTIM.LR=1e+30, 4 shots, split 1")
    rates = sorted(
        result["settings"][LEARNING_RATE] for result in read_all_results(tmp_path / "output")
    )
    assert (cli_result.exit_code, rates) == (1, [0.002, 0.002, 0.02, 0.02])
    assert "LR=0.02" in cli_result.stdout


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(batch,) =", "assert settings.scale; (batch,) ="),
        ("-SIGN * self.settings.scale *", "1 / torch.tensor(self.settings.scale) * 0 *"),
    ],
    ids=["exception", "nan_scores"],
)
def test_exception_or_nan_scores_fail_only_their_runs(run_bench, tmp_path, old, new):
    method = write_user_method(tmp_path / "lab")
    method.write_text(method.read_text().replace(old, new))
    cli_result = run_bench("--method", method, "--sweep", "TRAINER.MEANS.SCALE=0,1")
    assert (cli_result.exit_code, len(read_all_results(tmp_path / "output"))) == (1, 1)
    assert "SCALE=0.0" in cli_result.stderr.partition("1 of 2")[2]
    assert "means" in cli_result.stdout


def test_backbone_name_is_normalized_to_one_path_component(backbone):
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [1], [1])
    names = ["MODEL.BACKBONE.NAME=vit-l/14,SigLIP2-B/16+dinov2-b/14"]
    experiments = make_experiments(["prototypes"], "digits", sweeps=names)
    directory_names = [
        experiment.get_directory(Path(), task, backbone, "bench").path.name.rpartition("_")[0]
        for experiment in experiments
    ]
    assert directory_names == ["ViT-L-14", "SigLIP2-B-16+DINOv2-B-14"]
