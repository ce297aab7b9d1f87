"""A tiny byte-level BPE tokenizer, in a folder as a model has it."""

import json
import string

WORDS = ["an", "be", "do", "go", "he", "it", "me", "no"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}U\n{{ m.content }}{% endfor %}\nA"


def write_tokenizer(folder):
    tokens = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]
    merges = [pair for w in WORDS for pair in (["Ġ", w[0]], [f"Ġ{w[0]}", w[1]])]
    merges.append(["x", "y"])  # a token, but " xy" is two
    tokens += ["".join(pair) for pair in merges]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": len(tokens), "content": "<s>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
