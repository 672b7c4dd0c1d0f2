"""Row labels: a run's non-default settings, and any other value that distinguishes its row."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from utl.experiments.results import Result

BACKBONE_KEY = "MODEL.BACKBONE.NAME"
RUNNER_KEY = "runner"
NUM_KNOWN_KEY = "DATASET.NUM_KNOWN"
UNLABELLED_KEY = "DATASET.UNLABELLED"
UNLABELLED_HASH_KEY = "DATASET.UNLABELLED_SHA256"
# An external trainer records about a hundred keys and no defaults. Its label has these keys, and
# those under its own TRAINER prefix.
MAIN_KEYS = ("OPTIM.MAX_EPOCH", "OPTIM.LR", "DATALOADER.TRAIN_X.BATCH_SIZE")
# A label has a hash key or one of DISAMBIGUATING_KEYS only if runs differ in its value.
HASH_KEY_PATTERN = re.compile(r"code|copy|WEIGHTS|.*_SHA256")
DISAMBIGUATING_KEYS = (BACKBONE_KEY, RUNNER_KEY, NUM_KNOWN_KEY, "VERSION", "USE_CUDA")
IMPLICIT_SETTINGS = {"MODEL.PRECISION": "float32"}  # a run records only other precisions
# An external trainer's checkpoint without a record: the config's training keys did not produce it.
CHECKPOINT_KEY = "CHECKPOINT"
UNVERIFIED_CHECKPOINT_TERMS = {"of unknown settings": "unknown settings", "none": "no checkpoint"}
TRAINING_KEY_PREFIXES = ("OPTIM.", "DATALOADER.", "TRAIN.")


def has_unverified_checkpoint(run: Result) -> bool:
    return run["settings"].get(CHECKPOINT_KEY) in list(UNVERIFIED_CHECKPOINT_TERMS)


def get_augmentation(run: Result) -> str:
    return "unknown" if has_unverified_checkpoint(run) else run["augmentation"]


def flatten_config(run: Result) -> dict[str, Any]:
    """Return the run's settings, backbone, entry point, data hash and code hash as one mapping."""
    config = IMPLICIT_SETTINGS | run["settings"]
    if has_unverified_checkpoint(run):
        config = {key: config[key] for key in config if not key.startswith(TRAINING_KEY_PREFIXES)}
    config[BACKBONE_KEY] = run["backbone"]
    config[RUNNER_KEY] = run["door"]
    config["copy"] = run["collection"]
    config[NUM_KNOWN_KEY] = len(run.get("classes", ()))
    if run["door"] in ("stock", "imported"):  # in other runs, the settings determine these
        config["score"] = run["score"]
        config["augmentation"] = get_augmentation(run)
    config["code"] = run.get("code") or run.get("utl_version", "")
    return config


def _get_defaults(run: Result) -> dict[str, Any]:
    recorded = run.get("defaults") or {}
    defaults = IMPLICIT_SETTINGS | recorded.get("method", {}) | recorded.get("benchmark", {})
    return {key: value for key, value in defaults.items() if key not in DISAMBIGUATING_KEYS}


def get_overrides(run: Result) -> dict[str, Any]:
    """Return the run's settings that differ from their default or have no default."""
    if has_unverified_checkpoint(run):
        return {CHECKPOINT_KEY: run["settings"][CHECKPOINT_KEY]}
    defaults = _get_defaults(run)
    trainer_prefix = f"TRAINER.{run['method'].upper()}." if run["door"] == "stock" else "TRAINER."

    def is_override(key: str, value: object) -> bool:
        if key in DISAMBIGUATING_KEYS or HASH_KEY_PATTERN.fullmatch(key):
            return False
        if key in defaults:
            return value != defaults[key]
        return (
            has_defaults(run)
            or "." not in key
            or key in MAIN_KEYS
            or key.startswith(trainer_prefix)
        )

    return {key: value for key, value in run["settings"].items() if is_override(key, value)}


def _get_method_kinds(run: Result) -> list[str]:
    return run.get("notes", {}).get("kind", "").split(", ")


def get_track(run: Result) -> list[str]:
    """Name the run's inputs besides its shots and the current test image. The default is []."""
    kinds = _get_method_kinds(run)
    track = []
    if source := run["settings"].get(UNLABELLED_KEY):
        track.append(f"unlabelled {source}")
    elif "transductive" in kinds:
        track.append("unlabelled test")
    if "stream" in kinds:
        track.append("stream")
    return track


def format_method_name(run: Result) -> str:
    """Return the method's name with its kind and track, so that every output format shows them."""
    qualifiers = ", ".join(filter(None, dict.fromkeys([*_get_method_kinds(run), *get_track(run)])))
    return f"{run['method']} ({qualifiers})" if qualifiers else run["method"]


def has_defaults(run: Result) -> bool:
    """Return False for runs of external trainers and of release 0.2.1, which record no defaults."""
    return run["door"] == "imported" or (run["door"] != "stock" and bool(run.get("defaults")))


def build_label_terms(runs: Sequence[Result]) -> list[dict[str, str]]:
    """Return each run's label terms: its overrides, and the values that vary within their scope."""
    values_by_scope: dict[Hashable, set[str]] = defaultdict(set)
    for run in runs:
        defaults = {} if has_unverified_checkpoint(run) else _get_defaults(run)
        for key, value in (flatten_config(run) | defaults).items():
            values_by_scope[_get_scope(run, key)].add(repr(value))
    terms = []
    for run in runs:
        varying = {
            key: value
            for key, value in flatten_config(run).items()
            if len(values_by_scope[_get_scope(run, key)]) > 1
        }
        terms.append(format_label_terms(varying | get_overrides(run)))
    return terms


def _get_scope(run: Result, key: str) -> Hashable:
    """Identify the runs that are expected to agree with `run` on `key`.

    By default they are those of the same method and entry point, and also of the same data set if
    the benchmark overrides the key's default.
    """
    method_scope = (run["method"], run["door"], has_unverified_checkpoint(run))
    scopes = {
        BACKBONE_KEY: None,
        RUNNER_KEY: run["method"],
        "WEIGHTS": (method_scope, run["backbone"]),
        "copy": run["dataset"],
        NUM_KNOWN_KEY: run["dataset"],
        UNLABELLED_HASH_KEY: run["settings"].get(UNLABELLED_KEY),
    }
    benchmark_defaults = (run.get("defaults") or {}).get("benchmark", ())
    return key, scopes.get(key, method_scope), run["dataset"] if key in benchmark_defaults else None


def format_label_terms(values: Mapping[str, Any]) -> dict[str, str]:
    """Return `NAME=value` for each key. NAME is the key's last component, unless ambiguous.

    The backbone and the entry point come first, without a NAME. Hashes are cut to six digits.
    """
    terms = {key: values[key] for key in (BACKBONE_KEY, RUNNER_KEY) if key in values}
    suffix_counts = Counter(["NAME", *(key.rpartition(".")[2] for key in values)])
    for key in sorted(values.keys() - terms.keys()):
        suffix = key.rpartition(".")[2]
        text = str(values[key])
        if HASH_KEY_PATTERN.fullmatch(key):
            text = re.sub(r"([0-9a-f]{6})[0-9a-f]{6,}", r"\1", text)
        terms[key] = f"{suffix if suffix_counts[suffix] == 1 else key}={text}"
        if key == CHECKPOINT_KEY:
            terms[key] = UNVERIFIED_CHECKPOINT_TERMS.get(text, terms[key])
    return terms
