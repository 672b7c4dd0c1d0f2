"""`utl bench --coop` with a checkout's trainers and datasets."""

import json
import subprocess
import sys
import time
from itertools import product

import pytest
import torch

from tests.conftest import (
    are_state_dicts_equal,
    assert_cli_error,
    find_single_file,
    invoke_cli,
    read_all_results,
)
from tests.own_methods import LORA, write_file
from tests.plugin.conftest import EXTERNAL_TRAINER_KEYS, TINY_INPUT_KEYS, get_git_status, run_python
from tests.synthetic_datasets import make_noise, save_image

CONFIG = "configs/trainers/CoOp/vit_b16_ep50.yaml"
# Like PromptSRC, it accumulates weights outside its model, and finishes with their mean.
AVERAGING = """
import os
import time

@TRAINER_REGISTRY.register()
class Averaging(LoRA):
    total, count = {}, 0

    def run_epoch(self):
        while self.epoch == 2 and os.path.exists("hold"):
            open("held", "w").close()
            time.sleep(0.1)
        super().run_epoch()
        weights, self.count = self.model.state_dict(), self.count + 1
        self.total = {name: self.total.get(name, 0) + weights[name] for name in weights}
        if self.count == self.max_epoch:
            self.model.load_state_dict({name: t / self.count for name, t in self.total.items()})
"""


@pytest.fixture
def bench_args(coop, weights_file, tmp_path, monkeypatch):
    """Arguments of `utl bench` for a checkout with the LoRA trainer of docs/own-method.md."""
    write_file(coop / "trainers/lora.py", LORA + AVERAGING)
    script = coop / "train.py"
    script.write_text(f"import trainers.lora\n{script.read_text()}")
    monkeypatch.chdir(tmp_path)
    options = ["--coop", coop, "--split", 0, "--backbone", weights_file, "--device", "cpu"]
    return ["bench", "digits", 2, *options, "OPTIM.MAX_EPOCH", 4, *TINY_INPUT_KEYS]


def load_final_weights(directory):
    return torch.load(find_single_file(directory, "model.pth.tar-4"))["state_dict"]


def test_the_documented_lora_joins_the_table_and_is_trained_once(bench_args, coop, tmp_path):
    args = [*bench_args, "--trainer", f"LoRA={CONFIG}", "--method", "clip", "OPTIM.LR", 1]
    table = invoke_cli(*args).stdout
    assert all(f"\n{name} " in table for name in ("LoRA", "clip"))
    lora, clip = read_all_results(tmp_path / "output")
    assert lora["fingerprint"] == clip["fingerprint"]
    assert lora["by_score"]["knn"] != clip["by_score"]["knn"]  # LoRA changes the features
    cost = lora["cost"]
    assert (cost["parameters"], cost["image_encoder"]) == (2 * 2 * (128 + 384), ["train", "test"])
    assert min(cost["train_seconds"], cost["test_milliseconds"]) > 0
    assert not list(tmp_path.rglob("interim*"))

    invoke_cli(*args, "--sweep", "TEST.SCORE=msp,knn", "--trainer", f"lora={CONFIG}")
    knn = next(r for r in read_all_results(tmp_path / "output/digits/LoRA") if r["score"] == "knn")
    assert knn["auroc"] == lora["by_score"]["knn"]["auroc"]
    assert knn["cost"] == lora["cost"]  # rescored, not retrained

    write_file(coop / "trainers/lora.py", LORA.replace("rank=2", "rank=1"))
    log = invoke_cli(*args).stderr
    assert "lora.py" in log
    assert clip in read_all_results(tmp_path / "output")  # reused, with the same timings


def test_a_killed_trainer_resumes_to_the_same_weights_with_any_worker_count(bench_args, tmp_path):
    args = [*bench_args, "--trainer", f"Averaging={CONFIG}"]
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "utl", *map(str, args)]) as command:
        while command.poll() is None and not (tmp_path / "held").exists():
            time.sleep(0.05)
        command.kill()
    (tmp_path / "hold").unlink()
    record = json.loads(find_single_file(tmp_path / "output", "origin.json").read_text())
    record["cost"]["train_seconds"] += 500
    find_single_file(tmp_path / "output", "origin.json").write_text(json.dumps(record))
    assert "will resume training" in run_python("-m", "utl", *args, cwd=tmp_path).stderr
    assert read_all_results(tmp_path / "output")[0]["cost"]["train_seconds"] > 500
    invoke_cli(*args, "--output", "uninterrupted", "DATALOADER.NUM_WORKERS", 0)
    assert are_state_dicts_equal(
        load_final_weights(tmp_path / "output"), load_final_weights(tmp_path / "uninterrupted")
    )


@pytest.mark.parametrize(
    ("args", "expected_values"),
    [
        (["--trainer", "UTL"], ["UTL", "CoCoOp", "--method"]),
        (["--trainer", "LoRA"], ["trainers/LoRA", "--trainer LoRA=FILE"]),
        (["--trainer", "CoOp", "--unlabelled", "test"], ["UNLABELLED", "CoOp"]),
        (["--trainer=CoOp", "--method=clip", "TRAINER.COCOOP.N_CTX", 2], ["TRAINER.COCOOP.N_CTX"]),
    ],
)
def test_bad_input_is_rejected_before_any_run(bench_args, tmp_path, args, expected_values):
    assert_cli_error(invoke_cli(*bench_args, *args), *expected_values)
    assert not (tmp_path / "output").exists()


def test_a_trainer_needs_a_checkout(run_bench):
    assert_cli_error(run_bench("--trainer", "CoOp"), "--coop")


PETS = ["Abyssinian", "american_bulldog", "basset_hound", "Bengal", "pug"]


def write_pets(dataset_directory):
    """Write Oxford Pets without CoOp's split file. Its labels are not in ASCII order."""
    for part, numbers in (("trainval", range(5)), ("test", range(5, 7))):
        rows = list(product(enumerate(PETS, start=1), numbers))
        write_file(
            dataset_directory / f"annotations/{part}.txt",
            "".join(f"{p}_{n} {k} 1 1\n" for (k, p), n in rows),
        )
        for (label, pet), number in rows:
            save_image(dataset_directory / f"images/{pet}_{number}.jpg", make_noise(label, number))


def test_a_checkouts_dataset_uses_coops_base_classes_as_known(coop, run_bench, tmp_path):
    options = ["--coop", coop, "--root", tmp_path / "data", "DATASET.KNOWN", "base"]
    options += ["--trainer", "ZeroshotCLIP", "--method", "clip", *EXTERNAL_TRAINER_KEYS]
    write_pets(tmp_path / "data" / "oxford_pets")
    assert run_bench(*options, dataset="oxford_pets", shots=2).exit_code == 0
    dassl_result, bench_result = read_all_results(tmp_path / "output")
    assert dassl_result["fingerprint"] == bench_result["fingerprint"]
    assert (bench_result["dataset"], bench_result["test_images"]) == ("OxfordPets-base", 10)

    program = f"""
from dassl.config import get_cfg_default
from datasets.oxford_pets import OxfordPets
cfg = get_cfg_default()
cfg.DATASET.ROOT = {str(tmp_path / "data")!r}
for cfg.DATASET.SUBSAMPLE_CLASSES in ("base", "new"):
    print("classes", *OxfordPets(cfg).classnames)
"""
    lines = run_python("-B", "-c", program, cwd=coop).stdout.splitlines()
    base, new = (line.split()[1:] for line in lines if line.startswith("classes"))
    assert list(bench_result["chosen_shots"]) == base
    assert {name for name, entry in bench_result["by_class"].items() if entry["label"] < 0} == set(
        new
    )
    assert not get_git_status(coop)


def test_a_checkouts_dataset_has_seeded_splits_too(coop, run_bench, tmp_path):
    options = ["--coop", coop, "--root", tmp_path / "data", "--method", "prototypes"]
    assert_cli_error(run_bench(*options, dataset="dtd"), "dtd", "--root", "DATASETS.md")
    split = {"train": [], "val": [], "test": []}
    for (label, name), number in product(enumerate(["banded", "dotted", "woven"]), range(9)):
        save_image(
            tmp_path / f"data/dtd/images/{name}/{name}_{number}.jpg", make_noise(label, number)
        )
        split[list(split)[number % 3]].append([f"{name}/{name}_{number}.jpg", label, name])
    write_file(tmp_path / "data/dtd/split_zhou_DescribableTextures.json", json.dumps(split))
    run_bench(*options, dataset="dtd", shots=2, splits=[3])
    (result,) = read_all_results(tmp_path / "output")
    assert (result["dataset"], result["split"]) == ("DescribableTextures-2known", 3)
    assert run_bench(*options, dataset="dtd", shots=2, splits=[3]).exit_code == 0
    assert read_all_results(tmp_path / "output") == [result]  # reused, with the same timings
