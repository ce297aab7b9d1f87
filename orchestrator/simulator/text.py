"""What a simulated model says."""

import itertools
import random

from orchestrator.simulator.openai import Completion

_SENTENCE = " This text is simulated, and no model wrote it."
_GARBAGE = ("的", "ъ", " ))", "ค", "##", " ال", "ÿ", "_{", "었", " zxq", "\\\\", "ῶ")


def answer(completion: Completion, *, garbled: bool) -> list[str]:
    if garbled:
        return random.choices(_GARBAGE, k=completion.max_tokens)
    words = [f" {word}" for word in _SENTENCE.split()]
    endless = itertools.cycle(words) if completion.body.get("ignore_eos") else words
    return list(itertools.islice(endless, completion.max_tokens))
