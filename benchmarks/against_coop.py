"""Compare the loss, gradient and step time of OpenCoOp and CoOp's trainer, on the CPU in float32.

Both use the same context vectors and batch. COOP is a checkout of CoOp. Requires Dassl. Prints
JSON.
"""

from __future__ import annotations

import json
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
import torch
from timing import describe_machine, time_median, time_once

from utl.cli.main import configure_process
from utl.cli.options import DIRECTORY_PATH, report_errors, root_option
from utl.data.benchmarks import get_benchmark
from utl.learning.support_set import Batch
from utl.training.yaml_loader import get_shipped_config_path
from utl_dassl.launcher import check_script, prepare_checkout


def build_trainer(
    train_globals: dict[str, Any], trainer: str, dataset: str, overrides: list[str]
) -> Any:
    cfg = train_globals["get_cfg_default"]()
    train_globals["extend_cfg"](cfg)
    cfg.merge_from_file(
        str(get_shipped_config_path(f"datasets/{get_benchmark(dataset).name}.yaml"))
    )
    cfg.merge_from_file(str(get_shipped_config_path("trainers/OpenCoOp/vit_b16_ep50.yaml")))
    cfg.merge_from_list(["TRAINER.NAME", trainer, "TRAINER.COOP.PREC", "fp32", *overrides])
    cfg.USE_CUDA = False
    cfg.DATALOADER.NUM_WORKERS = 0
    trainer_instance = train_globals["build_trainer"](cfg)
    trainer_instance.before_epoch()
    trainer_instance.batch_idx = 0
    trainer_instance.num_batches = 2  # mid-epoch, so that the scheduler does not step
    return trainer_instance


def compare_trainers(coop_trainer: Any, utl_trainer: Any) -> dict[str, float]:
    images = next(iter(coop_trainer.train_loader_x))
    batch = Batch(
        utl_trainer.feature_extractor.backbone.encode_pixels(images["img"]), images["label"]
    )
    context = coop_trainer.model.prompt_learner.ctx
    with torch.no_grad():
        utl_trainer.model.ctx.copy_(context)
    coop_loss = coop_trainer.forward_backward(images)["loss"]
    utl_loss = utl_trainer.forward_backward(batch)["loss"]
    gradient_error = float((utl_trainer.model.ctx.grad - context.grad).norm() / context.grad.norm())
    coop_seconds = time_median(lambda: coop_trainer.forward_backward(images), 2)
    utl_seconds = time_median(lambda: utl_trainer.forward_backward(batch), 20)
    test_batch = next(iter(coop_trainer.test_loader))["img"]
    with torch.no_grad():
        test_seconds = time_once(lambda: coop_trainer.model_inference(test_batch))
    step_count = coop_trainer.max_epoch * len(coop_trainer.train_loader_x)
    test_batch_count = len(coop_trainer.test_loader.dataset) / len(test_batch)
    return {
        "stock_split_seconds": step_count * coop_seconds
        + test_batch_count * test_seconds,  # extrapolated
        "stock_test_batch_seconds": test_seconds,
        "stock_loss": coop_loss,
        "our_loss": utl_loss,
        "relative_gradient_error": gradient_error,
        "stock_step_seconds": coop_seconds,
        "our_step_seconds": utl_seconds,
        "step_speedup": coop_seconds / utl_seconds,
    }


@click.command(help=__doc__)
@click.argument("coop", type=DIRECTORY_PATH)
@click.argument("overrides", nargs=-1, metavar="[KEY VALUE]...")
@click.option("--dataset", default="digits", show_default=True)
@root_option
@report_errors()
def main(coop: Path, overrides: tuple[str, ...], dataset: str, root: str) -> None:
    configure_process()
    check_script(coop / "train.py")
    prepare_checkout(coop)
    train_globals = runpy.run_path(str(coop / "train.py"))
    with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(sys.stderr):
        options = ["DATASET.ROOT", root, "OUTPUT_DIR", output_directory, *overrides]
        measurements = compare_trainers(
            *(build_trainer(train_globals, name, dataset, options) for name in ("CoOp", "OpenCoOp"))
        )
    click.echo(json.dumps({**measurements, "machine": describe_machine()}, indent=1))


if __name__ == "__main__":
    main()
