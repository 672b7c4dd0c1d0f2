"""The nearest names, test images and tokens of a run's learned words and contexts.

Each table needs one optional member of the method:

- `learned_tokens()`: its contexts and unknown words by name, each [tokens, width];
- `unknown_features()`: the text features of its unknown words, [words, dim];
- `unknown_shares(features)`: the probability of each unknown word, [images, words].
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.word_features import get_word_features
from utl.common.errors import UTLError
from utl.data.task import Task
from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.experiments.results import get_test_image_names
from utl.experiments.tables.table import Cell, Row, Table
from utl.methods.base import Method
from utl.metrics import UNKNOWN
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, read_words

EXPLANATION_HOOKS = ("learned_tokens", "unknown_features", "unknown_shares")
TOKENS_PER_VECTOR = 5
BATCH_SIZE = 512


class Caption(NamedTuple):
    title: str
    note: str


NAMES_CAPTION = Caption(
    "The names nearest to the unknown words",
    f"Cosine: between the text features of the word's prompt and of '{DEFAULT_TEMPLATE}' with the "
    "name. The names are the shipped basis words and this run's classes.",
)
IMAGES_CAPTION = Caption(
    "The test images with the highest probability of each unknown word",
    "Share: the probability of the unknown word for the image, in percent.",
)
TOKENS_CAPTION = Caption(
    "The tokens nearest to the learned vectors",
    "Nearest tokens: by descending cosine of their embeddings. Learned vectors lie between token "
    "embeddings, so the nearest tokens are seldom meaningful words.",
)

type RowBlocks = Iterator[list[Row]]


def check_explainable(method: type[Method]) -> None:
    if not any(hasattr(method, hook) for hook in EXPLANATION_HOOKS):
        raise UTLError(
            f"{method.name} learns no words or contexts, so there is nothing to explain. For its "
            "results by class, use utl compare --by-class."
        )


@torch.no_grad()
def build_explanation_tables(
    model: Any, task: Task, feature_extractor: FeatureExtractor, top_k: int
) -> list[Table]:
    """Return a table for each of the model's hooks that yields rows, with `top_k` rows per word."""
    sections = {}
    if hasattr(model, "unknown_features") and len(features := model.unknown_features()):
        sections[NAMES_CAPTION] = _find_nearest_names(model.backbone, features, task, top_k)
    if hasattr(model, "unknown_shares"):
        sections[IMAGES_CAPTION] = _find_top_images(model, task, feature_extractor, top_k)
    if hasattr(model, "learned_tokens"):
        sections[TOKENS_CAPTION] = _find_nearest_tokens(model)
    tables = []
    for caption, section in sections.items():
        if blocks := list(section):
            columns = list(blocks[0][0])
            tables.append(Table([caption.title], columns, blocks, [caption.note]))
    if not tables:
        raise UTLError(f"With this run's settings, {model.name} learned no words or contexts.")
    return tables


def _find_nearest_names(
    backbone: Backbone, unknown_features: Tensor, task: Task, top_k: int
) -> RowBlocks:
    basis_words = read_words(BASIS_WORDS_FILE)
    class_names = [category.name for category in (*task.known, *task.unknown)]
    names = [*basis_words, *class_names]
    roles = [""] * len(basis_words)
    roles += ["known class"] * len(task.known) + ["unknown class"] * len(task.unknown)
    basis_features = get_word_features(backbone, basis_words, DEFAULT_TEMPLATE)
    name_features = torch.cat(
        [basis_features, backbone.encode_names(class_names, DEFAULT_TEMPLATE)]
    )
    for word_number, cosines in enumerate((unknown_features @ name_features.T).cpu(), start=1):
        yield [
            {
                "Unknown word": str(word_number),
                "Name": names[index],
                "Cosine": f"{cosine:.3f}",
                "Is a": roles[index],
            }
            for index, cosine in _iter_top_k(cosines, top_k)
        ]


def _find_top_images(
    model: Any, task: Task, feature_extractor: FeatureExtractor, top_k: int
) -> RowBlocks:
    batches = feature_extractor.iter_cached_batches(
        [sample.image for sample in task.test], BATCH_SIZE
    )
    probabilities = torch.cat([model.unknown_shares(features).cpu() for features in batches])
    class_names = {category.id: category.name for category in (*task.known, *task.unknown)}
    image_names = get_test_image_names(task)
    for word_number, word_probabilities in enumerate(probabilities.T, start=1):
        yield [
            {
                "Unknown word": str(word_number),
                "Image": image_names[index],
                "Class": class_names.get(task.test_classes[index], task.test_classes[index]),
                "Role": "unknown" if task.test[index].label == UNKNOWN else "known",
                "Share": Cell(100 * probability),
            }
            for index, probability in _iter_top_k(word_probabilities, top_k)
        ]


def _find_nearest_tokens(model: Any) -> RowBlocks:
    for name, vectors in model.learned_tokens().items():
        nearest_tokens = model.backbone.find_nearest_tokens(vectors, TOKENS_PER_VECTOR)
        yield [
            {"Learned": name, "Vector": str(number), "Nearest tokens": "  ".join(tokens)}
            for number, tokens in enumerate(nearest_tokens, start=1)
        ]


def _iter_top_k(values: Tensor, top_k: int) -> Iterator[tuple[int, float]]:
    """Yield (index, value) for the `top_k` largest `values`, in descending order."""
    top_values, indices = values.topk(min(top_k, len(values)))
    return zip(indices.tolist(), top_values.tolist(), strict=True)
