"""The evaluator that computes the metrics and result files of `utl bench` for any Dassl trainer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from dassl.evaluation import EvaluatorBase
from torch import Tensor
from yacs.config import CfgNode

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.serialization import FileFormat
from utl.data.task import Task
from utl.experiments import results
from utl.experiments.predictions import Predictions, Streams, build_test_streams
from utl.experiments.results import LOG_FILE, Result, describe_task, get_ground_truth, make_result
from utl.metrics import METRICS, UNKNOWN
from utl.scores import decide
from utl_dassl.config_conversion import check_external_trainer_keys
from utl_dassl.external_trainer import build_external_provenance, describe_external_dataset
from utl_dassl.provenance import Provenance
from utl_dassl.task_adapter import check_external_dataset_keys, get_task

type ModelOutput = Tensor | tuple[Tensor, Tensor | Mapping[str, Tensor]]

CONFUSION_FORMAT = FileFormat("confusion matrices")


class OpenSetEvaluator(EvaluatorBase):
    """Unknown test images have label -1. A trainer's `model_inference` returns one of:

    - logits [batch_size, classes], which are scored by MSP and by MLS;
    - `(logits, score)`, where `score` [batch_size] is higher for known images;
    - `(logits, {"name": score, ...})`, where the first entry is the primary score.
    """

    def __init__(self, cfg: CfgNode, lab2cname: Mapping[int, str] | None = None, **_: Any) -> None:
        super().__init__(cfg)
        if cfg.DATALOADER.TEST.SAMPLER != "SequentialSampler":
            raise UTLError(
                f"DATALOADER.TEST.SAMPLER is {cfg.DATALOADER.TEST.SAMPLER}, but the OpenSet "
                "evaluator matches scores to images by position. Set SequentialSampler."
            )
        check_external_trainer_keys(cfg)
        task = get_task(cfg)
        if not task:
            check_external_dataset_keys(cfg)
        if cfg.DATASET.UNLABELLED and not (task and task.track):
            raise UTLError(
                f"DATASET.UNLABELLED ({cfg.DATASET.UNLABELLED!r}) has no effect on "
                f"{cfg.TRAINER.NAME}. Remove the key."
            )
        results.reject_newer_format(
            results.RESULTS_FORMAT, Path(cfg.OUTPUT_DIR, results.RESULTS_FILE)
        )
        self.class_names = dict(lab2cname or {})
        # `MethodTrainer` and `CheckpointGuard` set the attributes below.
        self.provenance: Provenance | None = None  # None: derived from `cfg`
        self.files: Sequence[Path] = ()  # results.json stores their hashes
        self.streams: Streams = (
            build_test_streams(task) if task else {}
        )  # test indices, loader order
        self.compute_distance_scores: Callable[[], Mapping[str, list[float]]] = dict
        self.reset()

    def reset(self) -> None:
        self.predictions = Predictions()
        if self.provenance and self.provenance.monitor:
            self.provenance.monitor.seconds["test"] = 0

    def process(self, mo: ModelOutput, gt: Tensor) -> None:
        """Accumulate the model output `mo` and the labels `gt` [batch_size] of one batch."""
        logits, scores = decide(mo) if isinstance(mo, Tensor) else mo
        if isinstance(scores, Tensor):
            scores = {"own": scores}
        for score in scores.values():
            if score.shape != gt.shape:
                raise UTLError(
                    f"model_inference returned a score of shape {tuple(score.shape)}, expected "
                    f"{tuple(gt.shape)}. Return (logits, score), with one score per image."
                )
        if self.class_names and logits.shape[1] != len(self.class_names):
            raise UTLError(
                f"model_inference returned {logits.shape[1]} logits per image, expected "
                f"{len(self.class_names)}. Return (logits, score), with one logit per known class."
            )
        scores_by_rule = {rule.lower(): score for rule, score in scores.items()}
        self.predictions.add_batch(gt.tolist(), logits, scores_by_rule)

    def evaluate(self) -> dict[str, float]:
        """Return the metrics in percent. Accuracy is first, as `best_val` selects by the first."""
        if UNKNOWN not in self.predictions.labels:
            is_correct = np.equal(self.predictions.labels, self.predictions.predicted_labels)
            accuracy = 100 * float(is_correct.mean())
            print(f"=> result (no unknown images)\n* val_accuracy: {accuracy:.2f}%")
            return {"accuracy": accuracy}

        task = get_task(self.cfg)
        if task:
            self._check_test_order(task)
        result = self._build_result(task)
        lines = results.format_result_lines(result)
        print("\n".join(lines))
        if self.cfg.TEST.PER_CLASS_RESULT:
            self._print_class_results(result)
        if self.cfg.TEST.COMPUTE_CMAT:
            path = Path(self.cfg.OUTPUT_DIR, "confusion.json")
            CONFUSION_FORMAT.write_json(path, {"counts": self._compute_confusion_matrix().tolist()})
        self._append_to_first_log(lines)
        results.write_result(Path(self.cfg.OUTPUT_DIR), result, self.predictions, task, self.files)
        return {metric: result[metric] for metric in METRICS}

    def _check_test_order(self, task: Task) -> None:
        expected_labels = [
            task.test[index].label for indices in self.streams.values() for index in indices
        ]
        if self.predictions.labels != expected_labels:
            raise UTLError(
                f"The evaluator expected the {len(expected_labels)} test images of {task.dataset} "
                f"in loader order, and received {len(self.predictions.labels)} with other labels. "
                "Evaluate on the trainer's test_loader, with no unknown validation image."
            )

    def _build_result(self, task: Task | None) -> Result:
        """Add the distance scores, restore the task's image order, and compute the metrics."""
        provenance = self.provenance or build_external_provenance(self.cfg, self.class_names)
        cost: Result = {}
        if provenance.monitor:  # read first, so that it excludes the distance scores
            cost["cost"] = provenance.monitor.get_cost(len(self.predictions.labels))
        self.predictions.add_scores(self.compute_distance_scores())
        if task:
            self.predictions = self.predictions.to_task_order(self.streams)
            data = describe_task(task)
        else:
            data = describe_external_dataset(self.cfg, self.class_names)
        run = provenance.get_run_info()
        score_rule = run.score or self.predictions.resolve_score_rule(self.cfg.TEST.SCORE.lower())
        run = replace(run, score=score_rule)
        return make_result(run, data, self.predictions, get_ground_truth(task)) | cost

    def _compute_confusion_matrix(self) -> np.ndarray:
        """Return counts [classes + 1, classes]. Label -1 indexes the last row."""
        class_count = len(self.class_names)
        counts = np.zeros((class_count + 1, class_count), dtype=int)
        np.add.at(counts, (self.predictions.labels, self.predictions.predicted_labels), 1)
        return counts

    def _print_class_results(self, result: Result) -> None:
        counts = self._compute_confusion_matrix()
        print("=> per-class result")
        for label, class_name in sorted(self.class_names.items()):
            total = counts[label].sum()
            correct = counts[label, label]
            print(f"* class: {label} ({class_name})\ttotal: {total:,}\tcorrect: {correct:,}")
        class_rows = result.get("by_class", {}).values()
        unknown_rows = [row for row in class_rows if row["label"] == UNKNOWN]
        for row in sorted(unknown_rows, key=lambda row: -row["accepted"]):
            print(
                f"* unknown class: {to_printable(row['name'])}\ttotal: {row['images']:,}\t"
                f"accepted: {row['accepted']:.1f}%"
            )

    def _append_to_first_log(self, lines: list[str]) -> None:
        """A resumed run logs to log.txt-<time>, but parse_test_res.py reads only log.txt."""
        first_log_path = Path(self.cfg.OUTPUT_DIR, LOG_FILE)
        current_log = getattr(sys.stdout, "file", None)  # set by Dassl's `Logger`
        if not current_log or not first_log_path.exists():
            return
        if not first_log_path.samefile(current_log.name):
            with first_log_path.open("a", encoding="utf-8") as log:
                print(f"\nContinued in {current_log.name}", "Finish training", sep="\n", file=log)
                print(*lines, sep="\n", file=log)
