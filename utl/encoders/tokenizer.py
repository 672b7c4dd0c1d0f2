"""The tokenizer of a text encoder. Its vocabulary is loaded on first use."""

from __future__ import annotations

import html
import json
import string
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from utl.common.errors import UTLError
from utl.encoders.config import TextConfig, TokenizerConfig
from utl.encoders.hub import fetch_file
from utl.encoders.registry import NAMED_ENCODERS, OPEN_CLIP_CONFIG_FILE, parse_backbone_name

CLIP_BOS_ID = 49406
CLIP_EOS_ID = 49407


class SpecialTokens(NamedTuple):
    """The ids of the tokens that enclose and pad a prompt."""

    start: list[int]  # empty for SigLIP
    end: list[int]
    padding: int


class Tokenizer:
    """CLIP's BPE tokenizer, or a Hugging Face tokenizer read from JSON, without remote code."""

    def __init__(self, text_config: TextConfig) -> None:
        self.config = text_config.tokenizer
        self.max_length = text_config.context_length  # includes the special tokens

    def __call__(self, text: str) -> list[int]:
        """Return the token ids of `text` at the start of a prompt, without special tokens."""
        backend = _load_backend(self.config)
        if self.config is None:
            return list(backend.encode(text))
        text = clean_text(text, self.config.cleaning_mode)
        return list(backend.encode(text, add_special_tokens=False).ids)

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        if self.config is None:
            return SpecialTokens([CLIP_BOS_ID], [CLIP_EOS_ID], 0)
        padding_id = _find_padding_id(self.config)
        # The special tokens are those that the backend adds around a one-word text.
        word_ids = self("a")
        sequence_ids = list(_load_backend(self.config).encode("a").ids)
        word_index = sequence_ids.index(word_ids[0])
        start_ids = sequence_ids[:word_index]
        end_ids = sequence_ids[word_index + len(word_ids) :]
        return SpecialTokens(
            start_ids, end_ids if self.config.has_eos else [padding_id], padding_id
        )

    def decode_token(self, token_id: int) -> str:
        """Return the text of `token_id`, or an empty string for a special token."""
        if self.config is None and token_id >= CLIP_BOS_ID:
            return ""
        return _load_backend(self.config).decode([token_id]).strip()

    def encode_continuation(self, text: str) -> list[int]:
        """Return the token ids of `text` after other words. A token may include a leading space."""
        if self.config is None:
            return self(text)
        return self(f"a {text}")[len(self("a")) :]

    def append_eos(self, class_name: str, token_ids: list[int], context_length: int) -> list[int]:
        """Append the EOS token to `token_ids`, which follow `context_length` learned tokens.

        Raise `UTLError`, which names `class_name`, if the prompt is too long for the encoder.
        """
        token_ids = [*token_ids, *self.special_tokens.end]
        token_count = len(self.special_tokens.start) + context_length + len(token_ids)
        if token_count > self.max_length:
            raise UTLError(
                f"The class name '{class_name}' is too long: its prompt has {token_count} tokens, "
                f"and the text encoder accepts at most {self.max_length}. Shorten the name or "
                "reduce N_CTX."
            )
        return token_ids

    def encode_template(self, class_name: str, template: str) -> list[int]:
        """Return the token ids of `template` formatted with `class_name`, and the EOS token."""
        prompt = template.format(class_name.replace("_", " "))
        return self.append_eos(class_name, self(prompt), 0)

    def encode_class_name(self, class_name: str, context_length: int) -> list[int]:
        """Return the token ids of `class_name, ".", EOS` after `context_length` learned tokens."""
        token_ids = self.encode_continuation(f"{class_name.replace('_', ' ')}.")
        return self.append_eos(class_name, token_ids, context_length)


def _locate_file(config: TokenizerConfig, file_name: str) -> Path:
    if Path(config.repository).is_absolute():
        return Path(config.repository) / file_name
    return fetch_file(config.repository, file_name, config.revision)


def _find_padding_id(config: TokenizerConfig) -> int:
    """Return the id of the configured `pad_token`, else that of a conventional one, else 0."""
    settings = json.loads(_locate_file(config, "tokenizer_config.json").read_bytes())
    pad_token = settings.get("pad_token")
    if isinstance(pad_token, dict):
        pad_token = pad_token["content"]
    candidates = [pad_token] if pad_token else ["<pad>", "[PAD]"]
    token_ids = map(_load_backend(config).token_to_id, candidates)
    return next((token_id for token_id in token_ids if token_id is not None), 0)


@cache
def _load_backend(config: TokenizerConfig | None) -> Any:
    """Return open_clip's tokenizer if `config` is None, else one from `tokenizers`."""
    if config is None:
        from open_clip.tokenizer import SimpleTokenizer

        return SimpleTokenizer()

    import tokenizers

    path = _locate_file(config, "tokenizer.json")
    try:
        backend: Any = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises a plain Exception
        raise UTLError(f"Cannot read {path} ({error}). Delete it and download it again.") from error
    if hasattr(backend, "compile"):  # tokenizers 1.0; the transformers extra requires 0.x
        backend.padding = None
        backend.truncation = None
        return backend.compile()
    backend.no_padding()
    backend.no_truncation()
    return backend


def clean_text(text: str, cleaning_mode: str) -> str:
    """Reimplement open_clip's text cleaning. Importing open_clip would add seconds to a fit."""
    import ftfy

    text = html.unescape(html.unescape(ftfy.fix_text(text)))
    if cleaning_mode in ("canonicalize", "whitespace_underscore"):
        text = text.replace("_", " ")
    if cleaning_mode == "canonicalize":
        text = text.translate(str.maketrans("", "", string.punctuation))
    if cleaning_mode in ("canonicalize", "lower"):
        text = text.lower()
    return " ".join(text.split())


def find_tokenizer(backbone_name: str) -> Tokenizer | None:
    """Return the tokenizer of `backbone_name`, or None if only loading the model can tell."""
    encoder_name = parse_backbone_name(backbone_name)[0]
    if encoder_name.kind == "named":
        text_config = NAMED_ENCODERS[encoder_name.target].model_config.text
        return Tokenizer(text_config) if text_config else None
    if encoder_name.kind != "file" or encoder_name.architecture:
        return None
    config_path = Path(encoder_name.target).expanduser().with_name(OPEN_CLIP_CONFIG_FILE)
    return None if config_path.is_file() else Tokenizer(TextConfig())
