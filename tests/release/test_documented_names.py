"""The Python names in the manual of release 0.4.0 still exist."""

import inspect
from pkgutil import resolve_name

import pytest

from utl import OpenSetClassifier

DOCUMENTED_MEMBERS = {
    "utl.metrics": "auroc oscr",
    "utl.scores": "Decision decide",
    "utl.learning.heads": "Head",
    "utl.methods.base": "OptimiserSettings Stage above_zero at_least_zero",
    "utl.methods.base:Method": """
        Settings adapts_to_stream check classifier default_backbone default_batch_size
        default_optimiser default_test_batch_size earlier_settings head held_out joins_encoders
        needs_text patches random_parameter score_rules stages transductive uses_unlabelled
    """,
    "utl.methods.coop": "CoOp",
    "utl.methods.utl": "UTLSettings",
    "utl.methods.utl:UTL": """
        learned_tokens loss text_features unknown_features unknown_shares unknown_tokens
    """,
    "utl.encoders.backbone:Backbone": "from_model load",
    "utl_dassl": "extend_cfg",
}
BACKBONE_MEMBERS = """
    dim embed embed_names encode_names encode_pixels has_text image_encoders join logits prompts
    spans split text text_tower tokenize width
"""
CLASSIFIER_PARAMETERS = {
    "fit": "X y groups reject unlabelled",
    "predict": "X",
    "predict_nearest": "X",
    "predict_proba": "X",
    "predict_top": "X k",
    "score_samples": "X",
    "transform": "X",
    "calibrate": "X",
    "sort_into": "X folder",
    "to_onnx": "path",
}


def find_missing_members(target, member_names):
    return [name for name in member_names.split() if not hasattr(target, name)]


@pytest.mark.parametrize(("import_path", "member_names"), DOCUMENTED_MEMBERS.items())
def test_modules_and_classes_have_their_documented_members(import_path, member_names):
    assert find_missing_members(resolve_name(import_path), member_names) == []


def test_backbone_has_its_documented_members(backbone):
    assert find_missing_members(backbone, BACKBONE_MEMBERS) == []
    encoder_members = "dim exportable fingerprint name preprocessing"
    assert find_missing_members(backbone.image_encoders[0], encoder_members) == []


@pytest.mark.parametrize(("method_name", "parameter_names"), CLASSIFIER_PARAMETERS.items())
def test_classifier_methods_accept_their_documented_keywords(method_name, parameter_names):
    signature = inspect.signature(getattr(OpenSetClassifier, method_name))
    assert set(parameter_names.split()) <= signature.parameters.keys()
