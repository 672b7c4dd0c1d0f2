"""The input images of a review, keyed by content hash, so that identical files are one image."""

from __future__ import annotations

from collections.abc import Sequence

from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.file_hashes import UNREADABLE_IMAGES_MESSAGE
from utl.cache.populate import ProgressCallback, populate_fields
from utl.classifier.model import Model
from utl.common.errors import format_list, raise_if_errors
from utl.common.escaping import to_printable
from utl.images.image_ref import ImageRef
from utl.web.file_index import is_valid_cell


class ReviewImages:
    def __init__(
        self, model: Model, images: Sequence[ImageRef], on_progress: ProgressCallback
    ) -> None:
        """Encode the uncached `images`. Unusable files are skipped and listed in `warnings`."""
        images = model.prepare_images(images)
        extractor = FeatureExtractor(model.backbone)
        errors: dict[ImageRef, object] = {
            image: f"The path {image.name} has a control character or a trailing space. Rename it."
            for image in images
            if not is_valid_cell(image.name)
        }
        images = [image for image in images if image not in errors]
        errors |= populate_fields(
            images, extractor.get_cache_fields(), extractor.batch_size, on_progress
        )
        images = [image for image in images if image not in errors]
        messages = list(map(to_printable, errors.values()))
        if not images:
            raise_if_errors(messages, UNREADABLE_IMAGES_MESSAGE)
        self.warnings = [format_list(messages, "These files were skipped:")] if messages else []

        self.all_images = images  # with all copies
        self.images: dict[str, ImageRef] = {}
        for image in images:
            self.images.setdefault(image.key, image)
        features = extractor.read_cached(list(self.images.values()))
        self.features = dict(zip(self.images, features, strict=True))
