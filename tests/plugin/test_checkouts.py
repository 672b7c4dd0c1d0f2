"""End-to-end tests on clones of CoOp and MaPLe, in subprocesses."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from itertools import product

import pytest
import torch
from PIL import Image

from tests import synthetic_datasets
from tests.conftest import (
    are_state_dicts_equal,
    find_single_file,
    invoke_cli,
    load_run_state_dict,
    read_all_results,
)
from tests.own_methods import CONFIG_EXAMPLE, OFFSETS, write_file
from tests.plugin.conftest import (
    EXTERNAL_TRAINER_KEYS,
    FAST_UTL_KEYS,
    PROJECT,
    TINY_INPUT_KEYS,
    assert_same_run,
    clone_checkout,
    get_dassl_directory,
    get_git_status,
    load_epoch_checkpoint,
    run_python,
)

COPIED_IMPORTS = """
import datasets.open_benchmarks
import datasets.open_split
import trainers.open_evaluator
import trainers.open_methods
"""


def get_launcher_args(checkout):
    return ["-m", "utl", "dassl", checkout / "train.py"]


def insert_after(script, anchor, lines):
    script.write_text(script.read_text().replace(anchor, anchor + lines))


def add_two_lines(checkout):
    insert_after(checkout / "train.py", "import trainers.zsclip\n", "import utl_dassl\n")
    insert_after(checkout / "train.py", "    extend_cfg(cfg)\n", "    utl_dassl.extend_cfg(cfg)\n")


def copy_files(checkout):
    for directory in ("trainers", "datasets", "configs"):
        ignore = shutil.ignore_patterns("__*")
        shutil.copytree(
            PROJECT / directory, checkout / directory, ignore=ignore, dirs_exist_ok=True
        )
    assert all(line.startswith("??") for line in get_git_status(checkout).splitlines())
    insert_after(checkout / "train.py", "import trainers.zsclip\n", COPIED_IMPORTS)


# The files of release 0.4.0 that differ from today's, as users have copied them.
RELEASE_0_4_0_FILES = {
    "trainers/open_methods.py": """from utl_dassl import api
class OpenTrainer(api.MethodTrainer):
    pass
globals().update(api.register_trainers(OpenTrainer))
""",
    "datasets/open_benchmarks.py": """from utl_dassl import api
class OpenBenchmark(api.BenchmarkDataset):
    pass
@api.register_dataset
class OpenFolder(api.FolderDataset):
    pass
globals().update(api.register_benchmarks(OpenBenchmark))
""",
}


def copy_release_0_4_0_files(checkout):
    copy_files(checkout)
    for relative_path in ("trainers/utl.py", "trainers/open_trainer.py"):
        (checkout / relative_path).unlink()
    for relative_path, source in RELEASE_0_4_0_FILES.items():
        (checkout / relative_path).write_text(source)


@pytest.mark.parametrize(
    ("edits", "uses_launcher"),
    [
        ([], True),
        ([add_two_lines], False),
        ([copy_files], False),
        ([copy_release_0_4_0_files], False),
        ([copy_files, add_two_lines], True),
    ],
    ids=["launcher", "two lines", "copies", "copies of 0.4.0", "combined"],
)
def test_each_integration_matches_utl_bench(
    coop, make_flags, run_bench, tmp_path, edits, uses_launcher
):
    for edit in edits:
        edit(coop)
    options = ["--dataset-config-file", "configs/datasets/digits.yaml"]  # as in docs/dassl.md
    options += ["--config-file", "configs/trainers/UTL/vit_b16_ep50.yaml"]
    command = get_launcher_args(coop) if uses_launcher else ["train.py"]
    run_python(*command, *make_flags(options=options), cwd=coop)
    assert edits or not get_git_status(coop)
    run_bench(output="bench")
    (bench_result,) = read_all_results(tmp_path / "bench")
    (dassl_result,) = read_all_results(tmp_path / "output")
    assert_same_run(dassl_result, bench_result)


def test_coops_trainer_gives_the_same_scores_with_each_integration_and_worker_count(
    weights_file, tmp_path
):
    """CoOp's config file has warm-up, random crops and 8 workers."""
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotated by 90 degrees
    for label, index in product(range(4), range(6)):
        path = tmp_path / f"images/class{label}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(synthetic_datasets.make_noise(label, index)).save(path, exif=exif)
    flags = ["--trainer", "CoOp", "--seed", 1, "--backbone", weights_file, "--output-dir", "output"]
    flags += ["--dataset-config-file", "configs/datasets/folder.yaml"]
    flags += ["--config-file", "configs/trainers/CoOp/vit_b16_ep50.yaml", *TINY_INPUT_KEYS]
    flags += ["DATASET.FOLDER", tmp_path / "images", "DATASET.NUM_SHOTS", 2, "OPTIM.MAX_EPOCH", 3]
    scores = []
    for edit in (None, add_two_lines, copy_files):
        checkout = clone_checkout("COOP", tmp_path / str(len(scores)))
        if edit:
            edit(checkout)
            run_python("train.py", *flags, cwd=checkout)
        else:
            command = get_launcher_args(checkout)
            run_python(*command, *flags, "DATALOADER.NUM_WORKERS", 0, cwd=checkout)
        assert (checkout / "output/origin.json").is_file()
        scores.append((checkout / "output/scores.json").read_text())
    assert scores[0] == scores[1] == scores[2]


def test_the_documented_overrides_run_in_a_checkout(coop, make_flags, run_bench, tmp_path):
    """The loss in the docstring of trainers/utl.py, and `load_backbone` through `clip.load`."""
    copy_files(coop)
    path = coop / "trainers/utl.py"
    source = path.read_text()
    example = re.search(r"(?s)    from utl\.methods.*method = RegularizedUTL\n", source)[0]
    path.write_text(source[: source.rindex("@api.")] + textwrap.dedent(example))
    with (coop / "trainers/open_trainer.py").open("a") as file:
        file.write(
            "    def load_backbone(self):\n"
            "        import clip\n"
            "        model, _ = clip.load(self.cfg.MODEL.BACKBONE.NAME, 'cpu')\n"
            "        return api.Backbone.from_model(model, 'loaded-by-clip', 'cpu')\n"
        )
    run_python("train.py", *make_flags(), cwd=coop)
    run_bench(output="bench")
    (result,) = read_all_results(tmp_path / "output")
    assert result["backbone"] == "loaded-by-clip"
    assert "trainers/utl.py" in result["sources"]
    actual = load_epoch_checkpoint(tmp_path / "output/run", 3)["state_dict"]
    baseline = load_run_state_dict(tmp_path / "bench")
    assert actual["open_ctx"].norm() < baseline["open_ctx"].norm()
    torch.testing.assert_close(actual["closed_ctx"], baseline["closed_ctx"], atol=1e-5, rtol=0)


def test_a_killed_run_resumes_to_the_same_weights(coop, make_flags, make_trainer, tmp_path):
    keys = ["OPTIM.MAX_EPOCH", 80, "TRAIN.CHECKPOINT_FREQ", 4, "INPUT.CROPS", 2]
    command, directory = [*get_launcher_args(coop), *make_flags(*keys)], tmp_path / "output" / "run"
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and not (directory / "prompt_learner" / "checkpoint").exists():
            time.sleep(0.01)
        run.kill()
    assert not read_all_results(directory)
    assert "Resuming after epoch" in run_python(*command, cwd=tmp_path).stdout

    (result,) = read_all_results(directory)
    parsed = run_python(
        "-m",
        "utl",
        "dassl",
        coop / "parse_test_res.py",
        directory.parent,
        "--keyword",
        "oscr",
        cwd=tmp_path,
    )
    assert f"* oscr: {result['oscr']:.2f}%" in parsed.stdout
    uninterrupted = make_trainer(*keys, output="whole")
    uninterrupted.train()
    assert are_state_dicts_equal(
        load_epoch_checkpoint(directory, 80)["state_dict"], uninterrupted.model.state_dict()
    )


def test_the_script_runs_through_the_checkout_in_coop(coop, weights_file, tmp_path, monkeypatch):
    monkeypatch.setenv("COOP", str(coop))
    monkeypatch.setenv("DASSL", os.path.relpath(get_dassl_directory(), tmp_path))
    monkeypatch.setenv("UTL_PYTHON", sys.executable)
    options = ["--split", 2, "--seed", 0, "--backbone", weights_file, *FAST_UTL_KEYS]
    command = ["bash", PROJECT / "scripts/utl/main.sh", "digits", "2", *map(str, options)]
    (tmp_path / "utl").mkdir()
    table = subprocess.check_output(command, cwd=tmp_path, text=True)
    (result,) = read_all_results(tmp_path / "output")
    assert [result[key] for key in ("door", "split", "seed", "shots")] == ["plugin", 2, 0, 2]
    assert "digits" in table.splitlines()[0]
    assert find_single_file(tmp_path / "output", "model.pth.tar-3")
    rerun = invoke_cli(
        "bench", "digits", 2, "--coop", coop, "--output", tmp_path / "output", *options
    )
    assert rerun.exit_code == 0
    assert read_all_results(tmp_path / "output") == [result]  # reused, with the same timings


def test_external_trainers_run_with_warmup_and_workers_and_share_one_table(
    coop, weights_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("COOP", str(coop))
    monkeypatch.setenv("UTL_PYTHON", sys.executable)
    keys = ["MODEL.BACKBONE.NAME", weights_file, "TRAIN.PRINT_FREQ", 1, "SEED", 1, *FAST_UTL_KEYS]
    keys += TINY_INPUT_KEYS  # and the 8 workers of CoOp's config files
    command = ["bash", PROJECT / "scripts/side_by_side.sh", "digits", "4", *map(str, keys)]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)
    results = {result["method"]: result for result in read_all_results(tmp_path / "output")}
    assert set(results) == {"utl", "CoOp", "CoCoOp", "ZeroshotCLIP"}
    assert len({result["fingerprint"] for result in results.values()}) == 1
    assert all(f"\n{name} " in table for name in results)
    assert (
        "lr 1.0000e-05"
        in find_single_file(tmp_path / "output/digits/CoCoOp", "log.txt").read_text()
    )
    assert not get_git_status(coop)

    options = [
        "--method",
        "clip",
        "--split",
        0,
        "--backbone",
        weights_file,
        "--output",
        tmp_path / "z",
    ]
    invoke_cli("bench", "digits", 4, *options)
    (bench_result,) = read_all_results(tmp_path / "z")
    for rule in ("msp", "energy", "knn", "mahalanobis"):
        auroc = results["ZeroshotCLIP"]["by_score"][rule]["auroc"]
        assert auroc == pytest.approx(bench_result["by_score"][rule]["auroc"], abs=0.2)
    parameter_counts = {name: result["cost"]["parameters"] for name, result in results.items()}
    assert (parameter_counts["CoOp"], parameter_counts["ZeroshotCLIP"]) == (16 * 128, 0)
    assert "OPTIM.LR" not in results["ZeroshotCLIP"]["settings"]


def test_a_custom_method_on_a_directory_gives_one_result_with_and_without_the_checkout(
    coop, run_bench, tmp_path
):
    write_file(tmp_path / "lab" / "offsets.yaml", CONFIG_EXAMPLE)
    code = OFFSETS.replace("    Settings = ", "    config = 'offsets.yaml'\n    Settings = ")
    dataset_directory = synthetic_datasets.write_cifar_folders(tmp_path / "images", 10)
    for index in range(3):
        synthetic_datasets.save_image(
            tmp_path / "night" / f"{index}.png", synthetic_datasets.make_noise(77, index)
        )
    args = ["--method", write_file(tmp_path / "lab" / "offsets.py", code)]
    args += ["--outliers", tmp_path / "night", "DATASET.NUM_KNOWN", 3]
    args += ["TRAINER.OPENOFFSETS.SCALE", 0.5]
    run_bench(*args, dataset=dataset_directory, shots=2, output="bench")
    assert run_bench(*args, "--coop", coop, dataset=dataset_directory, shots=2).exit_code == 0
    (bench_result,), (dassl_result,) = (
        read_all_results(tmp_path / "bench"),
        read_all_results(tmp_path / "output"),
    )
    assert_same_run(dassl_result, bench_result)
    assert (dassl_result["settings"]["OPTIM.NAME"], len(dassl_result["classes"])) == ("adam", 3)
    assert list(dassl_result["by_outlier_set"]["msp"]) == ["night"]
    assert run_bench(*args, "--coop", coop, dataset=dataset_directory, shots=2).exit_code == 0
    assert read_all_results(tmp_path / "output") == [dassl_result]  # reused, with the same timings


def test_bench_logs_the_trainer_and_a_failed_force_keeps_the_previous_run(
    coop, run_bench, tmp_path
):
    args = ["--coop", coop, "--method", "CoOp"]
    log = run_bench(*args).stderr
    assert "OpenCoOp" in log
    assert "--trainer" in log
    (first,), run = (
        read_all_results(tmp_path / "output"),
        find_single_file(tmp_path / "output", "split0_seed1"),
    )
    (coop / "trainers/coop.py").rename(tmp_path / "moved.py")
    assert run_bench(*args, "--force").exit_code == 1
    assert read_all_results(run) == [first]
    (tmp_path / "moved.py").rename(coop / "trainers/coop.py")
    assert run_bench(*args, "--force").exit_code == 0
    (second,) = read_all_results(run)
    assert second["auroc"] == first["auroc"]
    assert run_bench(*args).exit_code == 0
    assert read_all_results(run) == [second]  # reused, with the same timings


def test_errors_have_no_traceback_without_the_launcher(coop, make_flags):
    add_two_lines(coop)
    process = run_python(
        "train.py", *make_flags("TEST.FINAL_MODEL", "best_val"), cwd=coop, check=False
    )
    assert process.returncode
    assert "Error: TEST.FINAL_MODEL best_val" in process.stderr
    assert "Traceback" not in process.stderr


def test_opencoop_matches_the_loss_and_gradient_of_coop(coop, weights_file, tmp_path):
    keys = ["MODEL.BACKBONE.NAME", weights_file, *EXTERNAL_TRAINER_KEYS]
    stdout = run_python(PROJECT / "benchmarks/against_coop.py", coop, *keys, cwd=tmp_path).stdout
    measurements = json.loads(stdout)
    assert measurements["our_loss"] == pytest.approx(measurements["stock_loss"], rel=1e-5)
    assert measurements["relative_gradient_error"] < 1e-4


OPENAI_PARITY = """
import clip, torch, utl_dassl
from torch.nn.functional import normalize
from tests.synthetic_datasets import make_noise
from utl.data.task import read_categories
from utl.encoders.backbone import Backbone
from utl.cache.feature_extractor import FeatureExtractor
from utl.images.image_ref import ImageRef

utl_dassl.patch_clip()
model, preprocess = clip.load("ViT-B/32", "cpu")
backbone = Backbone.from_model(model, device="cpu")
assert backbone.fingerprint == Backbone.load("ViT-B/32", "cpu").fingerprint
names = [c.synonyms for c in read_categories("tinyimagenet")] + ["Crème  brûlée &amp; 猫 42"]
for name, row in zip(names, clip.tokenize(names).tolist()):
    assert row[1 : row.index(max(row))] == backbone.tokenize(name), name  # the end token is largest
image = ImageRef("make_noise", make_noise(0, size=300)[:250])
with torch.no_grad():
    text = model.encode_text(clip.tokenize(["a photo of a cat.", "a photo of a go-kart."]))
    image_features = model.encode_image(preprocess(image.open())[None])
utl_text = backbone.encode_names(["cat", "go-kart"], "a photo of a {}.")
print(float((utl_text - normalize(text)).abs().max()))
features = FeatureExtractor(backbone).encode_uncached([image])
print(float((features - normalize(image_features)).abs().max()))
"""


def test_tokens_and_features_equal_those_of_openais_package(coop):
    program = f"import sys; sys.path.append({str(PROJECT)!r})\n{OPENAI_PARITY}"
    text_error, image_error = map(float, run_python("-c", program, cwd=coop).stdout.split())
    assert max(text_error, image_error) < 2e-5


def test_utl_and_maple_share_one_table(tmp_path):
    maple = clone_checkout("MAPLE", tmp_path)
    for label, index in product(range(3), range(5)):
        synthetic_datasets.save_image(
            tmp_path / f"data/{'abc'[label]}/{index}.png",
            synthetic_datasets.make_noise(label, index),
        )
    args = ["--trainer", "maple", "--method", "clip", "--coop", maple, "--split", 0]
    args += ["--backbone", "ViT-B/32"]  # MaPLe hard-codes CLIP's widths
    keys = ["OPTIM.MAX_EPOCH", 1, "TRAINER.MAPLE.PROMPT_DEPTH", 2]
    outcome = invoke_cli(
        "bench", tmp_path / "data", 1, "--output", tmp_path / "output", *args, *keys
    )
    assert "MaPLe/vit_b16_c2_ep5_batch4_2ctx.yaml" in outcome.stderr
    assert all(text in outcome.stdout for text in ("\nMaPLe ", "\nclip ", "PROMPT_DEPTH=2"))
    dassl_result, clip_result = read_all_results(tmp_path / "output")
    assert dassl_result["fingerprint"] == clip_result["fingerprint"]
    assert dassl_result["cost"]["parameters"] == 2 * (2 * 512 + 512 * 768 + 768)
    assert dassl_result["added_scores"] == ["energy", "knn", "mahalanobis"]
    assert not get_git_status(maple)
