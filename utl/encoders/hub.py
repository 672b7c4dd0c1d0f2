"""Downloads from the Hugging Face hub. Cached files are used without a network request."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.file_download import repo_folder_name

from utl.common.errors import UTLError

logger = logging.getLogger(__name__)


class HubWeights(NamedTuple):
    """A cached weights file, and the repository and commit that it comes from."""

    path: Path
    repository: str
    commit: str


@contextmanager
def _wrap_hub_errors(repository: str, file_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client also raises its HTTP library's exceptions
        cause = " ".join(str(error).split())
        raise UTLError(
            f"Cannot download {file_name} from huggingface.co/{repository} ({cause}). Check the "
            "name and the connection, or copy the Hugging Face cache from a machine that has the "
            "file."
        ) from error


def _resolve_revision(repository: str, revision: str | None) -> str | None:
    """Return the commit that the cache records for the branch or tag `revision`, else `revision`.

    A download by branch would advance the cached reference, and with it every other file of the
    repository, to the latest upstream commit.
    """
    directory_name = repo_folder_name(repo_id=repository, repo_type="model")
    reference = Path(hub.constants.HF_HUB_CACHE, directory_name, "refs", revision or "main")
    return reference.read_text() if reference.is_file() else revision


def find_cached_file(repository: str, file_name: str, revision: str | None = None) -> Path | None:
    """Return the path of a repository's file in the Hugging Face cache, or None."""
    with _wrap_hub_errors(repository, file_name):
        path = hub.try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def fetch_file(repository: str, file_name: str, revision: str | None = None) -> Path:
    """Return the path of a repository's file, and download it if it is not cached."""
    if path := find_cached_file(repository, file_name, revision):
        return path
    with _wrap_hub_errors(repository, file_name):
        revision = _resolve_revision(repository, revision)
        return Path(hub.hf_hub_download(repository, file_name, revision=revision))


def log_download(name: str, repository: str, size_megabytes: int, license_name: str) -> None:
    """Log a download as a warning, which is also shown if logging is not configured."""
    message = "Downloading %s (%s MB, licence %s) from huggingface.co/%s. This happens once."
    logger.warning(message, name, f"{size_megabytes:,}", license_name, repository)


def fetch_weights(
    name: str,
    repository: str,
    revision: str | None,
    file_names: Sequence[str],
    config_file_name: str | None = None,
) -> HubWeights:
    """Fetch the first of `file_names` that exists, and `config_file_name` from the same commit."""
    cached_names = (file for file in file_names if find_cached_file(repository, file, revision))
    file_name = next(cached_names, None) or _prepare_download(
        name, repository, revision, file_names
    )
    path = fetch_file(repository, file_name, revision)
    commit = path.parents[file_name.count("/")].name  # the path is snapshots/COMMIT/FILE_NAME
    if config_file_name:
        fetch_file(repository, config_file_name, commit)
    return HubWeights(path, repository, commit)


def _prepare_download(
    name: str, repository: str, revision: str | None, file_names: Sequence[str]
) -> str:
    """Return the first of `file_names` that exists on the hub, and log its size and licence."""
    with _wrap_hub_errors(repository, file_names[0]):
        revision = _resolve_revision(repository, revision)
        existing = (
            file for file in file_names if hub.file_exists(repository, file, revision=revision)
        )
        file_name = next(existing, file_names[0])
        url = hub.hf_hub_url(repository, file_name, revision=revision)
        size_bytes = hub.get_hf_file_metadata(url).size or 0
    license_name = "not stated"
    with suppress(Exception):  # the model card may be missing or invalid
        license_name = hub.metadata_load(fetch_file(repository, "README.md", revision))["license"]
    log_download(name, repository, round(size_bytes / 1e6), license_name)
    return file_name
