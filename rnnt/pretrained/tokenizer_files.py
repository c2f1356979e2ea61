"""A model's JSON files for `transformers`, after fine-tuning has extended or replaced its vocabulary."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rnnt.data.tokenizers import UNKNOWN, WORD_START, HuggingFaceTokenizer, Tokenizer

_BLANK = "<blank>"


def with_vocabulary(texts: Mapping[str, bytes], tokenizer: Tokenizer, durations: int) -> dict[str, bytes]:
    """Returns those of the source's files that change with the vocabulary.

    Args:
        texts: The source's JSON files, by name.
        tokenizer: The fine-tuned model's.
        durations: How many logits follow the tokens'.
    """
    size, blank = tokenizer.size, tokenizer.size - 1
    names = {"config.json", "generation_config.json", "tokenizer_config.json"} & texts.keys()
    records = {name: json.loads(texts[name]) for name in names}
    changes: dict[str, Any] = {"vocab_size": size, "blank_token_id": blank, "decoder_start_token_id": blank}
    changes["suppress_tokens"] = list(range(size, size + durations))
    if isinstance(tokenizer, HuggingFaceTokenizer):
        description = json.loads(tokenizer.content)
    else:  # The source's special tokens are gone, so the blank pads.
        description = _description(tokenizer.pieces)
        changes |= {"pad_token_id": blank, "pad_token": _BLANK, "eos_token_id": None, "eos_token": None}
    for record in records.values():
        record |= {key: value for key, value in changes.items() if key in record}
    records["config.json"] |= {"vocab_size": size, "blank_token_id": blank}
    records["tokenizer.json"] = description
    return {name: json.dumps(record, ensure_ascii=False, indent=2).encode() for name, record in records.items()}


def _description(pieces: Sequence[str]) -> dict[str, Any]:
    """A `tokenizer.json` that decodes as we do, and spells a text in the fewest pieces."""
    pieces = [*pieces[1:], _BLANK]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spaces = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": "always", "split": True}
    return {
        "version": "1.0",
        **dict.fromkeys(["truncation", "padding", "normalizer", "post_processor"]),
        "added_tokens": [{"id": pieces.index(piece), "content": piece, **flags} for piece in (UNKNOWN, _BLANK)],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": pieces.index(UNKNOWN), "vocab": [[x, -1.0] for x in pieces[:-1]]},
    }
