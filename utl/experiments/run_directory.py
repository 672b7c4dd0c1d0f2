"""The layout of the output directory."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from utl.common.files import hash_json
from utl.data.task import Task
from utl.experiments.results import format_shots
from utl.experiments.source_hashes import SourceHashes

SETTINGS_HASH_LENGTH = 10
CODE_HASH_LENGTH = 6
MAX_BACKBONE_NAME_LENGTH = 80


@dataclass(frozen=True)
class ExperimentDirectory:
    """`<method_directory>/<config_name>/<backbone_name>_<settings_hash><code_hash>`.

    It holds one subdirectory for each split and seed. The score rule is in `config_name` and in
    neither hash, so a run that differs only in its score rule can be found and rescored.
    """

    method_directory: Path
    config_name: str
    backbone_name: str
    settings_hash: str
    code_hash: str

    @property
    def name(self) -> str:
        return f"{self.backbone_name}_{self.settings_hash}{self.code_hash}"

    @property
    def path(self) -> Path:
        return self.method_directory / self.config_name / self.name

    def find_runs_with_any_config_name(self, run_name: str) -> list[Path]:
        """Return the existing run directories with the same hashes, whatever their score rule."""
        return sorted(self.method_directory.glob(f"*/{self.name}/{run_name}"))

    def find_runs_with_any_code(self, run_name: str) -> list[Path]:
        """Return the existing run directories with the same settings, whatever their code hash."""
        pattern = f"{self.backbone_name}_{self.settings_hash}*/{run_name}"
        return sorted((self.method_directory / self.config_name).glob(pattern))


def build_experiment_directory(
    output_directory: Path,
    task: Task,
    *,
    method_name: str,
    config_name: str,
    backbone: str,
    score_rule: str | None,
    identity: str,
    code: SourceHashes,
) -> ExperimentDirectory:
    """Return the directory of an experiment on `task`.

    `score_rule` is None for the method's default rule. `identity` identifies the settings, the
    weights and the entry point; it is hashed with the dataset's fingerprint.
    """
    config_name += f"_{format_shots(task.shots)}shots"
    if score_rule is not None:
        config_name += re.sub(r"\W", "-", f"_{score_rule}")
    return ExperimentDirectory(
        method_directory=output_directory / task.dataset / method_name,
        config_name=config_name,
        backbone_name=_to_file_name(backbone),
        settings_hash=hash_json([identity, task.dataset_fingerprint], SETTINGS_HASH_LENGTH),
        code_hash=code.hash[:CODE_HASH_LENGTH],
    )


def _to_file_name(backbone: str) -> str:
    stems = [Path(name).stem if Path(name).is_file() else name for name in backbone.split("+")]
    file_name = re.sub(r"[^\w.+-]+", "-", "+".join(stems)).strip("-.")
    return file_name[-MAX_BACKBONE_NAME_LENGTH:]
