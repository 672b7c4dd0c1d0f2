"""`utl bench --coop`: executing one run through a checkout's train.py in a subprocess."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

from utl.common.errors import UTLError
from utl.common.serialization import NewerFormatError
from utl.data.benchmarks import CheckoutDatasetReader, resolve_data_root
from utl.encoders.devices import select_device
from utl.experiments import dassl_checkpoints
from utl.experiments.experiment import ExternalExperiment, Run
from utl.training.config_values import ConfigValues
from utl_dassl.provenance import PROVENANCE_FILE, PROVENANCE_FORMAT, describe_data

# Not `-m utl`: a directory named utl in the working directory would shadow the package.
# prctl(PR_SET_PDEATHSIG, SIGKILL) ends the subprocess with its parent, so that a restarted command
# never shares the run directory with it.
_BOOTSTRAP_CODE = """import ctypes, sys
if sys.platform == "linux": ctypes.CDLL(None).prctl(1, 9)
sys.path = [entry for entry in sys.path if entry]
import utl.__main__"""

logger = logging.getLogger("utl.dassl")


def run_in_checkout(script: Path, run: Run, output_directory: Path) -> None:
    """Execute `run`. An interrupted run resumes, unless its checkpoint is corrupt or stale."""
    if not _can_resume(output_directory, run):
        shutil.rmtree(output_directory, ignore_errors=True)
    experiment = run.experiment
    environment = dict(os.environ)
    if isinstance(experiment, ExternalExperiment):
        flags = ["--trainer", experiment.name, "--config-file", str(experiment.config_file)]
        keys = dict(experiment.keys)
        environment["CUDA_VISIBLE_DEVICES"] = _get_visible_device(keys.pop("MODEL.DEVICE", "auto"))
    else:
        method = experiment.run_config.method
        logger.info("Running the method %s as the trainer %s.", method.name, method.trainer)
        source = experiment.source
        flags = ["--trainer", f"{source}:{method.name}" if source else method.trainer]
        keys = dict(experiment.run_config.keys)
    if isinstance(run.benchmark.reader, CheckoutDatasetReader):
        flags += ["--dataset-config-file", str(run.benchmark.reader.config)]
        keys["DATASET.BASE"] = run.benchmark.base_name
    command = [sys.executable, "-c", _BOOTSTRAP_CODE, "dassl", str(script), *flags]
    for key, value in (keys | _get_run_keys(run, output_directory)).items():
        command += [key, repr(value)]
    # Its output goes to stderr (descriptor 2), as stdout is reserved for the results table.
    exit_code = subprocess.run(command, stdout=2, env=environment).returncode
    if exit_code:
        raise UTLError(f"{script} exited with code {exit_code}. See its output above.")


def _get_run_keys(run: Run, output_directory: Path) -> ConfigValues:
    return {
        "DATASET.NAME": run.benchmark.dassl_name,
        "DATASET.ROOT": str(resolve_data_root(run.root)),
        "DATASET.FOLDER": str(run.benchmark.directory or ""),
        "DATASET.NAMES": str(run.benchmark.names_file or ""),
        "DATASET.OUTLIERS": [str(directory) for directory in run.benchmark.outliers],
        "DATASET.SPLIT": run.task.split,
        "DATASET.NUM_SHOTS": run.task.shots,
        "TEST.EVALUATOR": "OpenSet",
        "TEST.SCORE": run.experiment.score_rule,
        "OUTPUT_DIR": str(output_directory.absolute()),
        "SEED": run.task.seed,  # as a key, since train.py ignores --seed 0
    }


def _get_visible_device(device_name: str) -> str:
    """Return CUDA_VISIBLE_DEVICES for one device. CoOp's trainers use every visible GPU."""
    device = select_device(device_name)
    if device.type == "cpu":
        return ""
    device_index = device.index or 0
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_devices.split(",")[device_index] if visible_devices else str(device_index)


def _can_resume(directory: Path, run: Run) -> bool:
    """Return whether `directory` has a valid checkpoint with the data and code of `run`."""
    try:
        if isinstance(run.experiment, ExternalExperiment):
            record = PROVENANCE_FORMAT.read_json(directory / PROVENANCE_FILE)
            for pointer_path in directory.glob(f"*/{dassl_checkpoints.POINTER_FILE}"):
                checkpoint_path = pointer_path.parent / pointer_path.read_text().strip()
                if not dassl_checkpoints.has_valid_checksums(checkpoint_path):
                    return False
        else:
            file_name = (
                dassl_checkpoints.find_latest_file_name(directory) or dassl_checkpoints.POINTER_FILE
            )
            record = dassl_checkpoints.load_checkpoint(
                dassl_checkpoints.get_checkpoint_path(directory, file_name)
            )
    except NewerFormatError:
        raise
    except UTLError:
        return False
    changed_files = run.experiment.code.find_changed_files(record["run"]["sources"])
    return record["data"] == describe_data(run.task) and not changed_files
