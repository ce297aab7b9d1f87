"""The vocabulary of the simulated model, in which every word is one token."""

import functools
import itertools
import json

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
WORDS = ["".join(pair) for pair in itertools.product(_SYLLABLES, repeat=2)]


@functools.cache
def model_files() -> dict[str, str]:
    """Return the text of each file of a model that has a tokenizer and no weights, by file name.

    A front end that tokenizes prompts, as Dynamo's does, needs such a model in a simulation.
    """
    vocabulary = {token: number for number, token in enumerate(["<unk>", "</s>", *WORDS])}
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    files = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "eos_token_id": 1,
            "vocab_size": len(vocabulary),
            "max_position_embeddings": 1 << 21,
        },
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": template},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        },
    }
    return {name: json.dumps(content) for name, content in files.items()}
