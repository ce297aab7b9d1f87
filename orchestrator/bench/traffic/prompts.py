"""Two ways to make prompts of given lengths."""

import json
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.spec.diagnostics import InputError

Numbers = NDArray[np.int64]

_VERIFIED_PROMPTS = 4
_CORRECTIONS = 10


class Prompts(NamedTuple):
    corpus: bytes  # escaped for JSON
    starts: Numbers
    ends: Numbers
    tokens: Numbers  # the template's included


def word_prompts(lengths: Numbers, vocabulary: Vocabulary, chance: np.random.Generator) -> Prompts:
    """Slices of one random text. No two start at the same word, so none shares a prefix."""
    firsts = chance.permutation(len(lengths))
    words = Words(len(lengths) + lengths.max(), vocabulary, chance)
    edges = words.offsets[firsts], words.offsets[firsts + lengths]
    made = Prompts(words.text, *edges, lengths + vocabulary.overhead)
    for start, end, tokens in list(zip(*made[1:], strict=True))[:_VERIFIED_PROMPTS]:
        if (counted := vocabulary.count_wrapped(made.corpus[start:end].decode())) != tokens:
            raise InputError.of(
                "bad-tokenizer",
                f"{vocabulary.name} makes {counted} tokens of a prompt that should have {tokens}",
                "It merges across words. Pass --prompts inferencex, which encodes each prompt.",
            )
    return made


class Words:
    """One random text, whose slices are prompts of exact lengths."""

    def __init__(self, count: int, vocabulary: Vocabulary, chance: np.random.Generator) -> None:
        pieces = [f" {word}".encode() for word in vocabulary.words]
        drawn = [pieces[n] for n in chance.integers(len(pieces), size=count)]
        self.text, self.offsets = b"".join(drawn), np.cumsum([0, *map(len, drawn)])

    def slice(self, first: int, count: int) -> tuple[int, int, int]:
        return int(self.offsets[first]), int(self.offsets[first + count]), count


def inferencex_prompts(
    lengths: Numbers,
    offsets: Numbers,
    new_tokens: int,
    vocabulary: Vocabulary,
    chance: np.random.Generator,
) -> Prompts:
    """Runs of consecutive token ids, of which the first `new_tokens` are random.

    Decoding changes their count, so each is then corrected.
    """
    tokenizer = vocabulary.tokenizer
    assert tokenizer
    texts, tokens = [], []
    for index, (length, offset) in enumerate(zip(lengths.tolist(), offsets, strict=True)):
        ids = ((offset + index + np.arange(length)) % vocabulary.size).tolist()
        ids[:new_tokens] = chance.integers(vocabulary.size, size=min(new_tokens, length)).tolist()
        for _ in range(_CORRECTIONS + 1):
            text = tokenizer.decode(ids, skip_special_tokens=False)
            if len(ids := vocabulary.encode(text)) == length:
                break
            ids = (
                ids[:length]
                + chance.integers(vocabulary.size, size=max(length - len(ids), 0)).tolist()
            )
        texts.append(json.dumps(text, ensure_ascii=False)[1:-1].encode())
        tokens.append(vocabulary.count_wrapped(text))
    edges = np.cumsum([0, *map(len, texts)])
    return Prompts(b"".join(texts), edges[:-1], edges[1:], np.array(tokens))
