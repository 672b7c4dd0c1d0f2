"""The API of `utl serve`."""

import asyncio
import hashlib
import io
import signal
import socket
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests.classifier.synthetic_images import make_class_array, make_smooth_image, run_predict
from tests.conftest import PROJECT_ROOT, assert_cli_error, invoke_cli
from tests.web.conftest import CLASSES, HOST, assert_clean_exit, wait_until
from utl.classifier.model import Model
from utl.classifier.serialization import load_model
from utl.images import decoding, image_ref
from utl.images.file_discovery import list_images
from utl.images.image_ref import as_image
from utl.web import request_batcher, serve_schema, server, uploads
from utl.web.request_batcher import RequestBatcher
from utl.web.serve_app import create_serve_app

FORM_HEADERS = {"Content_Type": "multipart/form-data; boundary=separator"}


def create_test_app(model, host=HOST, fast=False):
    return create_serve_app(model, "0" * 64, host, fast)


@pytest.fixture
def client(start_server, model_path):
    return start_server(create_test_app(load_model(model_path, device="cpu")))


def encode_form(**parts):
    """Return a multipart body in which bytes are files, and strings are text fields."""
    body = b""
    for name, value in parts.items():
        file_name = '; filename="image.png"' if isinstance(value, bytes) else ""
        head = f'--separator\r\nContent-Disposition: form-data; name="{name}"{file_name}\r\n\r\n'
        body += head.encode() + (value if file_name else value.encode()) + b"\r\n"
    return body + b"--separator--\r\n"


def encode_png(label=0, index=30):
    content = io.BytesIO()
    Image.fromarray(make_class_array(label, index)).save(content, "PNG")
    return content.getvalue()


def assert_same_prediction(response, row):
    assert response.status == 200
    assert response.body.keys() == row.keys() - {"path"}
    assert (response.body["label"], response.body["nearest"]) == (row["label"], row["nearest"])
    assert response.body["score"] == pytest.approx(row["score"], abs=1e-3)


def test_predictions_match_utl_predict_for_all_image_formats(client, model_path, review_directory):
    exif = Image.Exif()
    exif[0x0112] = 6
    make_smooth_image(1, 0).crop((0, 0, 120, 60)).save(review_directory / "rotated.jpg", exif=exif)
    Image.fromarray(make_class_array(2, 0)[..., 2].astype(np.uint16) * 16).save(
        review_directory / "16bit.png"
    )
    paths = [image.name for image in list_images(review_directory)] + [
        PROJECT_ROOT / "tests/images/rotated.heic"
    ]
    rows = run_predict(model_path, *paths, "--top", 2)
    assert {None, *CLASSES} == {row["label"] for row in rows}
    for row in rows:
        with open(row["path"], "rb") as file:
            response = client("/predict?top=2", file.read())
        assert_same_prediction(response, row)
        assert [entry["label"] for entry in response.body["top"]] == [
            entry["label"] for entry in row["top"]
        ]
    assert client("/predict", encode_png()).body.keys() == {"label", "nearest", "score"}
    assert client("/model").body["labels"] == CLASSES
    assert client("/health").body["status"] == "ok"


def test_16_bit_images_use_the_intensity_range_of_the_model(
    start_server, classifier, train_directory, tmp_path
):
    classifier.set_params(levels=(100, 900)).fit(train_directory)
    Image.fromarray(make_class_array(0, 0)[..., 0].astype(np.uint16) * 3).save(
        tmp_path / "16bit.png"
    )
    response = start_server(create_test_app(classifier.model_))(
        "/predict", (tmp_path / "16bit.png").read_bytes()
    )
    assert response.body["score"] == pytest.approx(
        classifier.score_samples(tmp_path / "16bit.png")[0]
    )


def test_concurrent_requests_are_batched_and_get_separate_results(client, monkeypatch):
    bodies = [encode_png(index % 5, index) if index % 4 else b"no image" for index in range(1, 17)]
    bodies[7] = encode_png()[:200]
    paths = [f"/predict?top={index % 3}" for index in range(16)]
    sequential_responses = list(map(client, paths, bodies))
    batch_sizes = []
    arrived = []
    predict_request = RequestBatcher.predict_request
    predict_images = Model.predict_images

    def record_arrival(batcher, request):
        arrived.append(request)
        return predict_request(batcher, request)

    def predict_after_all_arrivals(instance, images, *arguments):
        wait_until(lambda: len(arrived) == 16)
        batch_sizes.append(len(images))
        return predict_images(instance, images, *arguments)

    monkeypatch.setattr(RequestBatcher, "predict_request", record_arrival)
    monkeypatch.setattr(Model, predict_images.__name__, predict_after_all_arrivals)
    with ThreadPoolExecutor(16) as executor:
        concurrent_responses = list(executor.map(client, paths, bodies))
    assert sum(batch_sizes) == 16 and len(batch_sizes) <= 2
    for response, expected in zip(concurrent_responses, sequential_responses, strict=True):
        if expected.status == 200:
            assert_same_prediction(response, expected.body)
            assert len(response.body.get("top", ())) == len(expected.body.get("top", ()))
        else:
            assert response == expected


def make_oversized_png():
    """Return a small PNG whose header declares 900 megapixels."""
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + encode_png()[24:29]
    return encode_png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode_png()[33:]


def test_invalid_input_gets_a_status_and_detail_and_the_server_continues(
    start_server, model_path, monkeypatch
):
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 100_000)
    client = start_server(create_test_app(load_model(model_path, device="cpu")))
    for body, headers, status, expected_detail in [
        (b"text", {}, 422, "request body"),
        (encode_png()[:200], {}, 422, "truncated"),
        (make_oversized_png(), {}, 422, "pixels"),
        (b"", {}, 400, "body"),
        (encode_png(), FORM_HEADERS, 400, "form"),
        (encode_form(file=b""), FORM_HEADERS, 400, "body"),
        (encode_form(file=encode_png(), other=encode_png()), FORM_HEADERS, 400, "one file"),
        (encode_form(file="image.png"), FORM_HEADERS, 422, "file=@"),
        (encode_form(file=encode_png(), top="3"), FORM_HEADERS, 422, "'top'"),
        (encode_form(file=bytes(200_000)), FORM_HEADERS, 413, "100,000 bytes"),
        (bytes(5_000_000), {}, 413, "100,000 bytes"),
        (iter([bytes(60_000)] * 3), {}, 413, "100,000 bytes"),  # chunked: no Content-Length
    ]:
        response = client("/predict", body, **headers)
        assert response.status == status and expected_detail in response.body["detail"]
    for query, expected_detail in [
        ("top=-1", "top='-1'"),
        ("threshold=99", "'threshold'"),
        ("box=1,2,3", "1,2,3"),
        ("box=", "XMIN"),
        ("box=9,9,9,20", "9,9,9,20"),
        ("box=900,900,990,990", "900,900,990,990"),
        ("box=0,0,9,9&box=0,0,20,20", "0,0,20,20"),
    ]:
        response = client(f"/predict?{query}", encode_png())
        assert response.status == 422 and expected_detail in response.body["detail"]
    assert client("/model?threshold=99").status == 422
    assert client("/predict", iter([encode_png()[:99], encode_png()[99:]])) == client(
        "/predict", encode_png()
    )


def test_form_gives_the_prediction_of_the_raw_body(client):
    content = encode_png() + bytes(2_000_000)  # large enough for a temporary file
    expected = client("/predict", encode_png())
    assert expected.status == 200 and client("/predict", content) == expected
    for form in (encode_form(file=content), encode_form(image=encode_png())):
        assert client("/predict", form, **FORM_HEADERS) == expected


def test_box_gives_the_prediction_of_its_crop_and_replaces_the_model_crop(start_server, model_path):
    crops = [Image.open(io.BytesIO(encode_png(label))).resize((40, 40)) for label in (0, 1)]
    frame = Image.new("RGB", (300, 200))
    frame.paste(crops[0], (10, 20))
    frame.paste(crops[1], (200, 100))
    frame.save(content := io.BytesIO(), "PNG")
    model = load_model(model_path, device="cpu")
    options = {**model.metadata.options, "crop": [200, 100, 240, 140]}
    model = replace(model, metadata=replace(model.metadata, options=options))
    client = start_server(create_test_app(model))
    assert client("/model").body["crop"] == [200, 100, 240, 140]
    for query, box, crop in [
        ("?box=10,20,50,60", [10, 20, 50, 60], crops[0]),
        ("", [200, 100, 240, 140], crops[1]),
    ]:
        (result,) = load_model(model_path, device="cpu").predict_images([as_image(crop, "crop")])
        body = client(f"/predict{query}", content.getvalue()).body
        assert (body["box"], body["nearest"]) == (box, result.prediction.nearest)
        assert body["score"] == pytest.approx(result.prediction.score, abs=1e-3)
    assert image_ref._decode_frame.cache_info().currsize == 0


def test_fast_mode_uses_the_fast_extractor(start_server, model_path, monkeypatch):
    model = load_model(model_path, device="cpu")
    client = start_server(create_test_app(model, fast=True))
    encode_batch = Mock(wraps=model.fast_extractor.encode_batch)
    monkeypatch.setattr(model.fast_extractor, "encode_batch", encode_batch)
    assert client("/predict", encode_png()).body["nearest"] == CLASSES[0]
    assert encode_batch.call_count == 1


def test_openapi_schema_describes_the_responses(client):
    paths = client("/openapi.json").body["paths"]
    assert paths.keys() == {"/predict", "/model", "/health"}
    operation = paths["/predict"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["top", "box"]
    assert "multipart/form-data" in operation["requestBody"]["content"]
    for url, body in [
        ("/predict", encode_png()),
        ("/predict?top=2&box=0,0,20,20", encode_png(4)),
        ("/predict?top=many", encode_png()),
        ("/predict", b""),
        ("/model", None),
        ("/health", None),
    ]:
        response = client(url, body)
        (operation,) = paths[url.partition("?")[0]].values()
        content = operation["responses"][str(response.status)]["content"]["application/json"]
        response_class = getattr(serve_schema, content["schema"]["$ref"].rpartition("/")[2])
        parsed = response_class.model_validate(response.body, strict=True)
        assert parsed.model_dump(exclude_unset=True) == response.body
    assert client("/docs").status == client("/redoc").status == 404


def test_out_of_memory_gives_503_and_the_server_continues(client, monkeypatch):
    for owner, name, allocate in [
        (decoding, "to_upright_rgb", lambda *_: np.empty(2**60, np.uint8)),
        (Model, "decide", lambda *_: torch.empty(2**60, dtype=torch.uint8)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, allocate)
            response = client("/predict", encode_png())
        assert response.status == 503 and "memory" in response.body["detail"]
        assert client("/predict", encode_png()).status == 200


@pytest.mark.parametrize("limit", ["bytes", "memory"])
def test_batch_is_split_at_the_byte_limit_or_when_memory_is_short(model_path, monkeypatch, limit):
    batcher = RequestBatcher(load_model(model_path, device="cpu"), fast=False)
    content = encode_png()
    batch_sizes = []
    predict_images = Model.predict_images

    def record_batch(model, images, *arguments):
        batch_sizes.append(len(images))
        if limit == "memory" and len(images) > 1:
            raise MemoryError
        return predict_images(model, images, *arguments)

    async def send_requests():
        files = [uploads.Upload(io.BytesIO(content), len(content)) for _ in range(6)]
        requests = [request_batcher.PredictionRequest(file, None, 0) for file in files]
        return await asyncio.gather(*map(batcher.predict_request, requests))

    monkeypatch.setattr(Model, "predict_images", record_batch)
    if limit == "bytes":
        monkeypatch.setattr(request_batcher, "MAX_BATCH_BYTES", 2 * len(content))
    assert [prediction.nearest for prediction in asyncio.run(send_requests())] == [CLASSES[0]] * 6
    assert batch_sizes == {"bytes": [1, 2, 2, 1], "memory": [1, 5, 1, 1, 1, 1, 1]}[limit]


def test_open_uploads_are_bounded_together(client, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PENDING_BYTES", len(encode_png()) + 49)
    with start_upload(client, encode_png()):  # sends 50 bytes
        wait_until(lambda: client("/predict", encode_png()).status == 503)
    wait_until(lambda: client("/predict", encode_png()).status == 200)
    assert client("/predict", encode_png()).status == 200


def start_upload(client, body):
    connection = socket.create_connection((HOST, client.port), timeout=60)
    request_head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(request_head.encode() + body[:50])
    return connection


def test_stalled_upload_blocks_no_other_request_and_times_out(client, monkeypatch):
    with start_upload(client, encode_png()):
        assert client("/predict", encode_png()).status == 200
    monkeypatch.setattr(uploads, "CHUNK_TIMEOUT_SECONDS", 0.1)
    with start_upload(client, encode_png()) as stalled_connection:
        assert stalled_connection.recv(12) == b"HTTP/1.1 408"


def test_any_host_header_is_allowed_only_on_a_network(client, start_server, model_path):
    # The app is configured as for a network, but its socket listens on loopback.
    network_client = start_server(create_test_app(load_model(model_path, device="cpu"), "0.0.0.0"))
    assert client("/health", Host="classifier:8000").status == 403
    assert network_client("/health", Host="classifier:8000").status == 200
    assert network_client("/predict", encode_png(), Origin="https://other.example").status == 403


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_finishes_open_requests(start_command, model_path, stop_signal):
    client = start_command("serve", model_path, "--port", 0, "--fast")
    description = client("/model").body
    assert description["sha256"] == hashlib.sha256(model_path.read_bytes()).hexdigest()
    assert description["fast"]
    with start_upload(client, encode_png()) as connection:
        assert client("/health").status == 200
        client.process.send_signal(stop_signal)
        time.sleep(0.5)
        connection.sendall(encode_png()[50:])
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert_clean_exit(client.process)


def test_port_in_use_error_names_the_port(client, model_path, review_directory, annotation_path):
    assert_cli_error(
        invoke_cli("serve", model_path, "--port", client.port), str(client.port), "--port"
    )
    assert_cli_error(
        invoke_cli(
            "review", model_path, review_directory, "-o", annotation_path, "--port", client.port
        ),
        "--port",
    )
