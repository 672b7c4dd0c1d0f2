"""Real servers on free loopback ports, with a tiny random backbone."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

import utl
from tests.classifier.synthetic_images import write_classes
from utl.classifier.inputs.validation import find_images
from utl.classifier.serialization import load_model
from utl.images.image_ref import ImageRef
from utl.web.annotations import AnnotationFile
from utl.web.review_app import create_review_app
from utl.web.review_session import ReviewSession
from utl.web.server import create_listener, get_url, run_server

CLASSES = ["=red <b>", "unknown", "青い_鳥"]
HOST = "127.0.0.1"


class Response(NamedTuple):
    status: int
    body: object


class Client:
    def __init__(self, url):
        self.url = url
        self.port = urlsplit(url).port

    def __call__(self, path, body=None, **headers):
        """Send a GET or, with `body`, a POST. A dict or list is sent as JSON."""
        if isinstance(body, dict | list):
            body = json.dumps(body)
            headers["Content_Type"] = "application/json"
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            content = response.read()
        is_json = response.getheader("content-type") == "application/json"
        return Response(response.status, json.loads(content) if is_json else content)

    def wait_until_idle(self):
        """Wait until the review has no running job, and return its status."""
        wait_until(lambda: not self("/api/status").body["busy"])
        return self("/api/status").body

    def post_labels(self, paths, label):
        """Set `label` over the current labels of `paths`."""
        labels = self("/api/decisions").body["labels"]
        keys = map(hash_image, paths)
        changes = {key: {"label": label, "expected": labels.get(key)} for key in keys}
        return self("/api/decisions", changes)

    def run_refit(self):
        """Refit, and return the error message or None."""
        assert self("/api/refit", {}).status == 202
        return self.wait_until_idle()["error"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_clean_exit(process):
    assert process.wait(60) == 0
    assert not re.search("traceback|error|abort", process.stderr.read(), re.IGNORECASE)


def hash_image(path):
    return ImageRef(str(path)).key


def swap_files(first_path, second_path):
    temporary_path = first_path.rename(first_path.with_suffix(".swap"))
    second_path.rename(first_path)
    temporary_path.rename(second_path)


def load_refitted_model(annotation_path, number=1):
    path = annotation_path.with_name(f"model-reviewed-{number}.safetensors")
    return load_model(path, device="cpu")


def read_training_labels(model):
    """Return the label of each training image by key."""
    index = model.training_index
    labels = [*model.metadata.class_directories, "(refuse)"]  # the index of a reject image is -1
    return {key: labels[index.labels[row]] for key, row in index.index_by_key.items()}


@pytest.fixture
def train_directory(tmp_path):
    return write_classes(tmp_path / "photos", CLASSES)


@pytest.fixture
def review_directory(tmp_path):
    """Six more images of each known class and of two unknown classes."""
    return write_classes(tmp_path / "new", [*CLASSES, "yellow", "cyan"], first=8, count=6)


@pytest.fixture
def classifier(weights_file):
    return utl.OpenSetClassifier("prototypes", backbone=weights_file, device="cpu")


@pytest.fixture
def model_path(classifier, train_directory, tmp_path):
    classifier.fit(train_directory).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def annotation_path(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start_app(app):
            listener = stack.enter_context(create_listener(HOST, 0))
            stack.enter_context(run_server(app, listener))
            return Client(get_url(listener))

        yield start_app


@pytest.fixture
def start_review(annotation_path):
    """Return a function that starts an in-process review.

    `client.session` is the session, and `client.stop()` stops it.
    """

    def run_jobs(session, stop_event):
        while not stop_event.is_set():
            session.run_next_job()

    def start_session(model_path, *paths, backbone=None, threshold=None, port=0, output=None):
        model = load_model(model_path, backbone, "cpu")
        annotations = AnnotationFile(output or annotation_path)
        session = ReviewSession(model, model_path, annotations, threshold)
        stack = all_sessions.enter_context(ExitStack())
        stop_event = threading.Event()
        thread = threading.Thread(target=run_jobs, args=[session, stop_event])
        thread.start()
        stack.callback(thread.join)
        listener = stack.enter_context(create_listener(HOST, port))
        stack.enter_context(run_server(create_review_app(session, HOST), listener))
        stack.callback(stop_event.set)
        if paths:
            images = [image for path in paths for image in find_images(path)]
            session.load_images(images, [path for path in paths if path.is_dir()])
        client = Client(get_url(listener))
        client.session = session
        client.stop = stack.close
        return client

    with ExitStack() as all_sessions:
        yield start_session


@pytest.fixture
def start_command():
    """Return a function that runs `utl` in a subprocess. `client.process` is the process."""
    processes = []

    def start_process(*cli_args):
        argv = [sys.executable, "-m", "utl", *map(str, cli_args), "--device", "cpu"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell starts a background job with SIGINT ignored, and a child would inherit that.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(argv, **pipes)
        signal.signal(signal.SIGINT, previous_handler)
        processes.append(process)
        first_line = process.stdout.readline()
        assert "http://127.0.0.1:" in first_line, process.stderr.read()
        client = Client(first_line.split()[-1])
        client.process = process
        return client

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()
