"""The parameters and responses of `utl serve`, from which its OpenAPI schema is generated."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from utl.classifier.model import Label

IMAGE_SCHEMA = {"type": "string", "format": "binary"}
IMAGE_REQUEST_BODY = {
    "description": "One image file. Its format is detected from its content.",
    "required": True,
    "content": {
        "application/octet-stream": {"schema": IMAGE_SCHEMA},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": IMAGE_SCHEMA}, "required": ["file"]}
        },
    },
}
ERROR_DESCRIPTIONS = {
    400: "The body is empty, or is not a valid form with one file.",
    403: "The request is cross-origin, or its Host header is not allowed.",
    408: "The upload stalled.",
    413: "The body is too large.",
    422: "A parameter is unknown or invalid, or the image cannot be decoded.",
    503: "The server is short of memory or temporary storage. See the Retry-After header.",
}


class ClosedModel(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class PredictQuery(ClosedModel):
    top: Annotated[int, Field(ge=0)] = 0
    """The number of most probable known classes to list in `top`."""
    box: str | None = None
    """XMIN,YMIN,XMAX,YMAX in pixels of the upright image. The default is the model's crop."""


class ClassProbability(ClosedModel):
    label: Label
    probability: float
    """Among the known classes."""


class PredictResponse(ClosedModel):
    label: Label | None
    """The class, or null if `score` is below the threshold."""
    nearest: Label
    """The most probable known class."""
    score: float
    """Higher for known images."""
    box: Annotated[list[int], Field(min_length=4, max_length=4)] | None = None
    """[xmin, ymin, xmax, ymax]. Omitted for a whole image."""
    top: list[ClassProbability] | None = None
    """In descending order. Omitted without the parameter `top`."""


class ModelResponse(ClosedModel):
    sha256: str
    """Of the model file when the server started."""
    method: str
    backbone: str
    precision: str
    """Of the encoders during the fit."""
    fast: bool
    """Whether the server runs with --fast."""
    labels: list[Label]
    crop: list[int] | None
    """[xmin, ymin, xmax, ymax], which applies to a request without `box`."""
    threshold: float
    """The lowest accepted score."""
    keep: float | None
    """The expected fraction of known images that are accepted."""
    false_accept: float | None
    """The expected fraction of images like the reject images that are accepted."""


class HealthResponse(ClosedModel):
    status: Literal["ok"]
    version: str
    """Of UTL."""


class ErrorResponse(ClosedModel):
    detail: str
    """The cause, and the fix."""


def describe_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return the value of a route's `responses` for `status_codes`."""
    return {
        code: {"model": ErrorResponse, "description": ERROR_DESCRIPTIONS[code]}
        for code in status_codes
    }
