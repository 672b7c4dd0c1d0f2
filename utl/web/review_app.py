"""The routes of `utl review`."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Response
from pydantic import FiniteFloat

from utl.classifier.model import THUMBNAIL_SIZE
from utl.common.escaping import to_printable
from utl.images.image_ref import ImageRef
from utl.web.decisions import Change
from utl.web.review_session import ReviewSession
from utl.web.server import AsciiJSONResponse, create_app, read_upload
from utl.web.threshold_curve import describe_thresholds, find_threshold

PAGE_DIRECTORY = Path(__file__).with_name("page")
# Explicit, because `mimetypes` reads the Windows registry, which may have other values.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
PREVIEW_SIZE = 1024  # pixels
FRAME_SIZE = 400

Percentage = Annotated[float | None, Query(ge=0, le=100)]


def create_review_app(session: ReviewSession, host: str) -> FastAPI:
    def require_loaded_images() -> None:
        if not session.page_data:
            raise HTTPException(503, "The images are still loading.")

    def get_image(key: str) -> ImageRef:
        if image := session.get_image(key):
            return image
        raise _create_unknown_image_error(key)

    app = create_app(host)
    api = APIRouter(prefix="/api", dependencies=[Depends(require_loaded_images)])
    assets = {path.name: path for path in PAGE_DIRECTORY.iterdir() if path.suffix in MEDIA_TYPES}

    @app.get("/")
    @app.get("/page/{name}")
    def get_asset(name: str = "index.html") -> Response:
        if name not in assets:
            raise HTTPException(404)
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}
        return Response(assets[name].read_bytes(), 200, headers, MEDIA_TYPES[assets[name].suffix])

    @app.get("/api/status")
    def get_status() -> AsciiJSONResponse:
        status = dict(session.status)
        version = session.decisions.get_version() if status["model"] else None
        return AsciiJSONResponse(status | {"list": version})

    @api.get("/model")
    def get_model() -> AsciiJSONResponse:
        return AsciiJSONResponse(session.page_data)

    @api.get("/decisions")
    def get_decisions() -> AsciiJSONResponse:
        return AsciiJSONResponse(session.decisions.describe_state())

    @api.post("/decisions")
    def apply_changes(changes: dict[str, Change]) -> AsciiJSONResponse:
        return AsciiJSONResponse(session.decisions.apply_changes(changes))

    @api.post("/lost/discard")
    def discard_lost_labels(keys: list[str]) -> None:
        session.decisions.discard_lost_labels(keys)

    @api.get("/images/{key}")
    def get_thumbnail(key: str, large: bool = False) -> Response:
        size = PREVIEW_SIZE if large else THUMBNAIL_SIZE
        return _create_jpeg_response(session.initial_model.render_thumbnail(get_image(key), size))

    @api.get("/images/{key}/frame")
    def get_frame(key: str) -> Response:
        if content := session.initial_model.render_frame(get_image(key), FRAME_SIZE):
            return _create_jpeg_response(content)
        raise HTTPException(404, f"The image {key} has no box, or its file is missing.")

    @api.get("/images/{key}/neighbors")
    def get_neighbors(key: str) -> AsciiJSONResponse:
        if key not in session.review_images.features:
            raise _create_unknown_image_error(key)
        features = session.review_images.features[key]
        return AsciiJSONResponse(session.find_neighbors(get_image(key), features))

    @api.get("/groups/{index}/guess")
    def get_cluster_name(index: int) -> AsciiJSONResponse:
        cluster_count = len(session.predictions.queues.groups)
        if not 0 <= index < cluster_count:
            raise HTTPException(
                404, f"Expected a group index in [0, {cluster_count}), got {index}."
            )
        return AsciiJSONResponse(session.suggest_cluster_name(index))

    @api.post("/try")
    def predict_upload(image: Annotated[ImageRef, Depends(read_upload)]) -> AsciiJSONResponse:
        prediction = session.predict_upload(image)
        # Browsers cannot display HEIC or TIFF, and scale 16-bit images unlike the model.
        preview = base64.b64encode(
            session.initial_model.render_thumbnail(image, PREVIEW_SIZE)
        ).decode()
        return AsciiJSONResponse(prediction | {"preview": f"data:image/jpeg;base64,{preview}"})

    @api.post("/refit", status_code=202)
    def submit_refit() -> None:
        session.submit_refit()

    @api.get("/threshold")
    def describe_threshold(
        threshold: FiniteFloat | None = None, kept: Percentage = None, accepted: Percentage = None
    ) -> AsciiJSONResponse:
        predictions = session.predictions
        if threshold is None:
            threshold = find_threshold(predictions.model, kept, accepted)
        (step,) = describe_thresholds(predictions.model, predictions.get_scores(), [threshold])
        return AsciiJSONResponse(step)

    @api.post("/threshold", status_code=202)
    def submit_threshold(threshold: Annotated[FiniteFloat, Body(embed=True)]) -> None:
        session.submit_threshold(threshold)

    app.include_router(api)
    return app


def _create_jpeg_response(content: bytes) -> Response:
    return Response(content, 200, {"Cache-Control": "private, max-age=3600"}, "image/jpeg")


def _create_unknown_image_error(key: str) -> HTTPException:
    return HTTPException(404, f"The image {to_printable(key)} is not in this review.")
