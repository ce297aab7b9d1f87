import json

import pytest

from orchestrator.bench.tokenization.lookup import find_vocabulary
from orchestrator.bench.workloads import workload_of
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.sweep import Sweep
from tests.support.tokenizer import WORDS, write_kimi_tokenizer, write_tokenizer


def vocabulary(path, **keys):
    return find_vocabulary(str(path), workload_of(Sweep(**keys)).template_use)


@pytest.mark.parametrize("file", ["", "tiktoken.model"])
def test_kimis_tokenizer_is_read_as_data(tmp_path, file):
    found = vocabulary(write_kimi_tokenizer(tmp_path) / file, chat_template=True)
    assert (found.words, found.overhead) == (WORDS, 2)
    text = " an é中\n\x00 be"
    assert found.tokenizer.decode(found.encode(text)) == text


def test_a_pointer_in_place_of_it_is_named(tmp_path):
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        vocabulary(tmp_path)


def test_deepseek_v4_needs_no_template_and_another_model_does(tmp_path):
    (write_tokenizer(tmp_path) / "tokenizer_config.json").write_text("{}")
    with pytest.raises(InputError, match="no chat template"):
        vocabulary(tmp_path, chat_template=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    found = vocabulary(tmp_path, chat_template=True)
    assert (found.before[-6:-2], found.after[-7:]) == ("User", "<think>")
