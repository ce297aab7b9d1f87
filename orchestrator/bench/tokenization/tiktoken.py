"""Turns a tiktoken.model, as Kimi has, into a tokenizer.json. No code of the model's is run."""

import base64
import json
from collections.abc import Mapping
from typing import Any

# Kimi's tokenizer splits text by this pattern, which only its Python file holds.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# A byte-level vocabulary writes each byte that does not print as a character from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_REPLACEMENTS = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


def as_tokenizer_json(model: bytes, config: Mapping[str, Any]) -> bytes:
    """Convert the content of a tiktoken.model into the content of a tokenizer.json.

    `config` is the model's tokenizer_config.json, which names the special tokens. Raise ValueError
    if a line of the model is not a token in base64 followed by its rank.
    """
    pairs = (line.split() for line in model.splitlines() if line.strip())
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(_REPLACEMENTS): int(rank)
        for token, rank in pairs
    }
    # tiktoken always makes the merge whose result has the lowest rank.
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    flags_off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = [
        {"id": int(number), "content": token["content"], "special": True, **flags_off}
        for number, token in config.get("added_tokens_decoder", {}).items()
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {
        "type": "Split",
        "pattern": {"Regex": PATTERN},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = [split, byte_level | {"use_regex": False}]
    definition = {
        "version": "1.0",
        "added_tokens": special,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
    }
    return json.dumps(definition).encode()
