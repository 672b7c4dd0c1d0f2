import dataclasses
import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tests import synthetic_datasets
from utl.common.errors import UTLError
from utl.data import cifar, tiny_imagenet
from utl.data.download import Archive, fetch_archive


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that archives a directory and serves it on the loopback interface."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site = tmp_path / "site"
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish_directory(directory, archive_format):
        file = Path(
            shutil.make_archive(site / "data", archive_format, directory.parent, directory.name)
        )
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        return Archive(url, hashlib.md5(file.read_bytes()).hexdigest(), directory.name)

    yield publish_directory
    server.shutdown()
    server.server_close()


@pytest.fixture
def archive(publish, tmp_path):
    return publish(synthetic_datasets.write_cifar_pickles(tmp_path / "source", 10), "gztar")


def test_missing_cifar_is_downloaded_once(archive, tmp_path, capsys):
    reader, root = dataclasses.replace(cifar.read_cifar10, archive=archive), tmp_path / "root"
    assert len(reader(root).train["cat"]) == 5
    assert "GET" in capsys.readouterr().err
    assert [path.name for path in root.iterdir()] == ["cifar-10-batches-py"]
    reader(root)
    assert "GET" not in capsys.readouterr().err


def test_missing_tiny_imagenet_is_downloaded(publish, tmp_path, monkeypatch):
    archive = publish(synthetic_datasets.write_tiny_imagenet(tmp_path / "source"), "zip")
    monkeypatch.setattr(tiny_imagenet, "ARCHIVE", archive)
    assert len(tiny_imagenet.read_tiny_imagenet(tmp_path / "root").test) == 200


def test_existing_archive_is_not_downloaded(archive, tmp_path, capsys):
    assert (fetch_archive(archive, tmp_path / "site") / "test_batch").exists()
    assert "GET" not in capsys.readouterr().err


def test_wrong_checksum_or_url_leaves_no_file(archive, tmp_path):
    with pytest.raises(UTLError, match=f"{'0' * 32}.*{archive.md5}"):
        fetch_archive(archive._replace(md5="0" * 32), tmp_path / "root")
    with pytest.raises(UTLError, match=r"\.gone.*404"):
        fetch_archive(archive._replace(url=f"{archive.url}.gone"), tmp_path / "root")
    assert not list((tmp_path / "root").iterdir())
