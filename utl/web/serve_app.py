"""The routes of `utl serve`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError

import utl
from utl.classifier.console_output import serialize_prediction
from utl.classifier.model import Model
from utl.common.errors import UTLError
from utl.images.boxes import Box
from utl.web import serve_schema as schema
from utl.web.request_batcher import PredictionRequest, RequestBatcher
from utl.web.server import AsciiJSONResponse, create_app, is_loopback
from utl.web.uploads import UploadSpool


def create_serve_app(model: Model, model_hash: str, host: str, fast: bool = False) -> FastAPI:
    """Return the app for `model`, whose file has the SHA-256 `model_hash`."""
    # On a network, clients reach the server under host names that it cannot enumerate.
    app = create_app(host, allow_any_host=not is_loopback(host), openapi_url="/openapi.json")
    app.exception_handler(RequestValidationError)(_format_validation_error)
    batcher = RequestBatcher(model, fast)
    spool: UploadSpool = app.state.upload_spool
    metadata = model.metadata

    @app.post(
        "/predict",
        operation_id="predict",
        dependencies=[Depends(_make_query_check(*schema.PredictQuery.model_fields))],
        response_model=schema.PredictResponse,
        responses=schema.describe_errors(*schema.ERROR_DESCRIPTIONS),
        openapi_extra={"requestBody": schema.IMAGE_REQUEST_BODY},
    )
    async def predict(
        request: Request, query: Annotated[schema.PredictQuery, Query()]
    ) -> AsciiJSONResponse:
        """Predict the class of one image, or of one box in it, like `utl predict`."""
        if query.top:
            model.get_logit_factor()  # without probabilities, fail this request and not its batch
        box = metadata.crop if query.box is None else Box.parse_values(query.box)
        async with spool.open_upload(request) as upload:
            prediction = await batcher.predict_request(PredictionRequest(upload, box, query.top))
        return AsciiJSONResponse(serialize_prediction(prediction, box))

    @app.get(
        "/model",
        operation_id="get_model",
        dependencies=[Depends(_make_query_check())],
        response_model=schema.ModelResponse,
        responses=schema.describe_errors(403, 422),
    )
    async def get_model() -> AsciiJSONResponse:
        """Describe the model that is served."""
        return AsciiJSONResponse(
            {
                "sha256": model_hash,
                "method": metadata.method,
                "backbone": metadata.backbone,
                "precision": metadata.precision,
                "fast": fast,
                "labels": metadata.labels,
                "crop": metadata.crop,
                "threshold": metadata.threshold,
                "keep": metadata.keep,
                "false_accept": metadata.false_accept,
            }
        )

    @app.get("/health", operation_id="get_health", responses=schema.describe_errors(403))
    async def get_health() -> schema.HealthResponse:
        """Respond without waiting for inference."""
        return schema.HealthResponse(status="ok", version=utl.__version__)

    return app


def _make_query_check(*names: str) -> Callable[[Request], Awaitable[None]]:
    """Return a dependency that rejects repeated query parameters, and any other than `names`."""

    async def check_query(request: Request) -> None:
        for name in request.query_params:
            if name not in names:
                raise UTLError(
                    f"Unknown parameter '{name}'. {request.url.path} takes "
                    f"{' and '.join(names) or 'none'}."
                )
            if len(values := request.query_params.getlist(name)) > 1:
                raise UTLError(f"Expected one value of '{name}', got {values}.")

    return check_query


async def _format_validation_error(_: Request, error: RequestValidationError) -> AsciiJSONResponse:
    """Give `detail` as text, like every other error."""
    causes = [
        f"Invalid {item['loc'][-1]}='{item['input']}': {item['msg']}." for item in error.errors()
    ]
    return AsciiJSONResponse({"detail": " ".join(causes)}, 422)
