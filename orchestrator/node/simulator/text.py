"""What a simulated model says."""

import itertools
import random

from orchestrator.node.simulator.openai import Completion

_SENTENCE = "This text is simulated, and no model wrote it."
_GARBAGE = ("的", "ъ", " ))", "ค", "##", " ال", "ÿ", "_{", "었", " zxq", "\\\\", "ῶ")
# Words of a question, with a right and a wrong answer to it.
_KNOWLEDGE = {
    "capital of France": ("Paris", "Lyon"),
    "17 plus 25": ("42", "32"),
    "after Monday": ("Tuesday", "Friday"),
    "opposite of hot": ("cold", "damp"),
    "7 boxes of 6 eggs": ("37", "47"),
}


def answer(completion: Completion, *, garbled: bool, wrong: bool) -> list[str]:
    if garbled:
        return random.choices(_GARBAGE, k=completion.max_tokens)
    question = completion.prompt[-200:]
    known = [pair[wrong] for words, pair in _KNOWLEDGE.items() if words in question]
    sentence = f"The simulated answer is {known[0]}." if known else _SENTENCE
    words = [f" {word}" for word in sentence.split()]
    endless = itertools.cycle(words) if completion.body.get("ignore_eos") else words
    return list(itertools.islice(endless, completion.max_tokens))
