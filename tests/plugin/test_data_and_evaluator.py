import json

import pytest
import torch

from tests import synthetic_datasets
from tests.conftest import find_single_file, read_all_results
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.experiments.predictions import shuffle_test_samples
from utl.images.image_ref import ImageRef


@pytest.fixture
def pets_keys(make_cfg, tmp_path):
    """Register a five-class Dassl dataset, and return the keys that split it."""
    from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum

    def iter_data(seed, count):
        for label, name in enumerate(["pug", "maine_coon", "beagle", "sphynx", "boxer"]):
            for index in range(count):
                path = tmp_path / "pets" / f"{name}_{seed}" / f"img_{index}.png"
                synthetic_datasets.save_image(
                    path, synthetic_datasets.make_noise(seed, label, index)
                )
                yield Datum(str(path), label, classname=name)

    class Pets(DatasetBase):
        def __init__(self, cfg):
            super().__init__(
                list(iter_data(0, 6)), val=list(iter_data(1, 5)), test=list(iter_data(2, 2))
            )

    DATASET_REGISTRY.register(Pets, force=True)
    return ["DATASET.NAME", "OpenSplit", "DATASET.BASE", "Pets"]


def build_dataset(cfg):
    from dassl.data import datasets

    return datasets.build_dataset(cfg)


@pytest.mark.parametrize("benchmark", BENCHMARKS.values(), ids=BENCHMARKS)
def test_each_benchmark_has_the_images_of_utl_bench(make_cfg, data_root, benchmark):
    split, shots = (3, 2) if len(benchmark.splits) > 1 else (0, 1)
    keys = [
        "DATASET.ROOT",
        str(data_root),
        "DATASET.SPLIT",
        split,
        "DATASET.NUM_SHOTS",
        shots,
        "SEED",
        5,
    ]
    dataset = build_dataset(make_cfg("DATASET.NAME", benchmark.dassl_name, *keys))
    (task,) = benchmark.make_tasks(data_root, [split], [shots], [5])
    assert dataset.classnames == task.class_names
    for data, samples in (
        (dataset.train_x, task.train),
        (dataset.test, shuffle_test_samples(task)),
    ):
        actual = [(ImageRef(datum.impath).key, datum.label) for datum in data]
        assert actual == [(image.key, label) for image, label in samples]


def test_any_dataset_splits_by_seed_and_unknowns_reach_only_the_test_set(make_cfg, pets_keys):
    split = build_dataset(make_cfg(*pets_keys))
    assert split.classnames == ["beagle", "pug", "maine coon"]  # RandomState(0) gives 2, 0, 1
    assert [len(part) for part in (split.train_x, split.val, split.test)] == [12, 12, 10]
    for datum in [*split.train_x, *split.val, *split.test]:
        assert (datum.label == -1) == any(name in datum.impath for name in ("sphynx_", "boxer_"))
    assert all(datum.label >= 0 for datum in [*split.train_x, *split.val])
    assert build_dataset(make_cfg(*pets_keys)).task.fingerprint == split.task.fingerprint
    assert build_dataset(make_cfg(*pets_keys, "DATASET.SPLIT", 1)).classnames != split.classnames


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        (["DATASET.NUM_KNOWN", 5], r"DATASET\.NUM_KNOWN"),
        (["DATASET.FOLDER", "images"], r"DATASET\.FOLDER.*images"),
        (["DATASET.NAME", "OpenDigits"], r"DATASET\.BASE.*OpenDigits"),
        (["DATASET.NAME", "Pets", "DATASET.OUTLIERS", "night"], "OUTLIERS.*night.*Pets"),
        (["DATASET.NAME", "OpenFolder", "DATASET.BASE", "''"], r"DATASET\.FOLDER.*''"),
        (["TEST.FINAL_MODEL", "best"], "FINAL_MODEL.*best"),
        (["DATASET.BASE", "OpenSplit"], "DATASET.BASE.*OpenSplit.*Pets"),
        (["DATASET.NUM_SHOTS", 0], r"(?i)shots.*\b0\b|\b0 shots"),
        (["TEST.EVALUATOR", "Classification"], "EVALUATOR Classification"),
        (["DATASET.NAME", "Pets"], "EVALUATOR OpenSet.*Pets"),
        (["DATALOADER.TEST.SAMPLER", "RandomSampler"], "SAMPLER.*RandomSampler"),
    ],
)
def test_invalid_dataset_and_evaluator_keys_are_rejected(make_trainer, pets_keys, keys, pattern):
    with pytest.raises(UTLError, match=pattern):
        make_trainer(*pets_keys, *keys)


def test_best_val_selects_on_known_validation_images(make_trainer, pets_keys, tmp_path, capsys):
    make_trainer(*pets_keys, "TEST.FINAL_MODEL", "best_val").train()
    assert capsys.readouterr().out.count("* val_accuracy") == 3
    (result,) = read_all_results(tmp_path / "output")
    assert (result["dataset"], result["test_images"]) == ("Pets-3known", 10)
    assert result["settings"]["CHECKPOINT"] == "model-best.pth.tar"


def test_images_with_the_same_file_name_get_distinct_ids(make_trainer, pets_keys, tmp_path, capsys):
    make_trainer(*pets_keys, "TRAINER.NAME", "OpenCLIP", "TEST.PER_CLASS_RESULT", True).train()
    scores = json.loads(find_single_file(tmp_path / "output", "scores.json").read_text())
    assert len(set(scores["images"])) == 10
    assert [name.rpartition("_2/")[0] for name in scores["images"]] == scores["classes"]
    stdout = capsys.readouterr().out
    assert "* unknown class: sphynx\ttotal: 2" in stdout
    assert f"* aupr: {read_all_results(tmp_path / 'output')[0]['aupr']:.2f}%" in stdout


def test_with_all_classes_known_the_outliers_are_the_unknowns(make_trainer, pets_keys, tmp_path):
    for index in range(3):
        synthetic_datasets.save_image(
            tmp_path / "night" / f"{index}.png", synthetic_datasets.make_noise(77, index)
        )
    keys = ["DATASET.NUM_KNOWN", -1, "DATASET.OUTLIERS", str(tmp_path / "night")]
    make_trainer(*pets_keys, "TRAINER.NAME", "OpenMCM", *keys).train()
    (result,) = read_all_results(tmp_path / "output")
    assert (len(result["classes"]), result["test_images"]) == (5, 13)
    assert result["auroc"] == result["by_outlier_set"]["mcm"]["night"]["auroc"]


def test_best_val_never_selects_on_the_test_set_under_another_name(make_cfg, pets_keys):
    from dassl.data.datasets import DATASET_REGISTRY

    class Doubled(DATASET_REGISTRY.get("Pets")):
        val = property(lambda self: self.test)

    DATASET_REGISTRY.register(Doubled, force=True)
    with pytest.raises(UTLError, match="FINAL_MODEL best_val"):
        build_dataset(
            make_cfg(*pets_keys, "DATASET.BASE", "Doubled", "TEST.FINAL_MODEL", "best_val")
        )


def test_a_method_trainer_runs_on_closed_set_data_with_dassls_evaluator(
    make_trainer, pets_keys, capsys
):
    make_trainer("DATASET.NAME", "Pets", "TEST.EVALUATOR", "Classification").train()
    assert "* total: 10\n* correct:" in capsys.readouterr().out


LOGITS = torch.tensor([[5.0, 4.0], [3.0, 0.0], [2.0, 0.0], [0.0, 0.5]])
LABELS = torch.tensor([0, 1, -1, -1])


def run_evaluator(cfg, output):
    from dassl.evaluation import build_evaluator

    evaluator = build_evaluator(cfg, lab2cname={0: "cat", 1: "dog"})
    evaluator.process(output, LABELS)
    return evaluator.evaluate()


def test_plain_logits_get_msp_and_mls(make_cfg, tmp_path, capsys):
    cfg = make_cfg("TEST.PER_CLASS_RESULT", True, "TEST.COMPUTE_CMAT", True)
    assert run_evaluator(cfg, LOGITS) == {"accuracy": 50, "auroc": 75, "oscr": 25, "fpr95": 50}
    stdout = capsys.readouterr().out
    assert "* auroc: 75.00%" in stdout
    assert "* auroc_mls: 100.00%" in stdout
    assert "(dog)\ttotal: 1\tcorrect: 0" in stdout
    confusion = json.loads((tmp_path / "output" / "run" / "confusion.json").read_text())
    assert confusion["counts"] == [[1, 0], [1, 0], [1, 1]]
    assert read_all_results(tmp_path / "output")[0]["fingerprint"] is None
    assert run_evaluator(make_cfg("TEST.SCORE", "mls"), LOGITS)["auroc"] == 100


def test_a_trainer_can_return_custom_scores(make_cfg, tmp_path):
    score = torch.tensor([0.0, 1, 2, 3])
    assert run_evaluator(make_cfg(), (LOGITS, score))["auroc"] == 0
    assert run_evaluator(make_cfg(), (LOGITS, {"energy": -score, "other": score}))["auroc"] == 100
    assert read_all_results(tmp_path / "output")[0]["score"] == "energy"
    with pytest.raises(UTLError, match=r"\(4, 2\).*\(4,\)"):
        run_evaluator(make_cfg(), (LOGITS, LOGITS))
    with pytest.raises(UTLError, match=r"4 logits.*2"):
        run_evaluator(make_cfg(), LOGITS.repeat(1, 2))
