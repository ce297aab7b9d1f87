"""What is taken for a credential, and what must stay readable."""

import json

import pytest

from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.plan.secrets import mask, mask_plan, mask_stream
from orchestrator.spec.secrets.marks import Marker, as_template, mask_credentials, restore_secrets
from orchestrator.spec.secrets.recognition import is_secret
from orchestrator.spec.yaml.reader import read_text
from tests.support.plans import shipped_plans

TOKEN = "hf_" + "a1" * 17

# In each text the secret is @, and what it is masked in stays as it was.
FORMS = [
    ("REDIS_PASS", "@"),
    ("api-key", "@"),
    ("dbPassword", "@"),
    ("MYSQL_PWD", "@"),
    ("", "pip install -i https://me:@\0index/simple x"),
    ("", "redis://:@\0cache:6379/0"),
    ("", "export REDIS_PASS=@; start"),
    ("", "PGPASSWORD='@' psql"),
    ("", 'hf auth login --token "@" --add-to-git-credential'),
    ("", "start --password=@ --verbose"),
    ("", "curl -sS -u me:@ https://x"),
    ("", 'curl -H "Authorization: Bearer @" https://x'),
    ("", "curl -H 'X-Api-Key: @' https://x"),
    ("", "docker login -u me -p @ registry"),
    ("", "https://x/file?a=1&token=@&b=2"),
    ("", "ALL,HF_TOKEN=@,A=1"),
    ("", """echo '{"user": "me", "password": "@"}' >f"""),
    ("", r'echo "{\"secret_key\": \"@\", \"a\": 1}" >f'),
    ("", "cat >f <<END\npassword: @\nEND"),
    ("extra", '{"store": [{"secret_key": "@", "bucket": "b"}]}'),
    ("extra", '{"api_keys": {"alice": "@"}, "n": 1}'),
    ("extra", json.dumps({"inner": json.dumps({"token": "@"})})),
    ("extra", '{"args": ["--password", "@", "--port", "1"]}'),
]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_only_the_credential_is_masked(name, form):
    def holding(secret):
        return form.replace("@", secret).replace("\0", "@")

    marker = Marker()
    marked = marker.in_text(name, holding("Hunter2x"))
    assert mask_credentials(name, holding("Hunter2x")) == holding("<secret>")
    assert restore_secrets(marked, marker.secrets) == holding("Hunter2x")


@pytest.mark.parametrize(
    "token",
    [TOKEN, "sk-proj-" + "a_1" * 9, "ghp_" + "b2" * 18, "nvapi-" + "c-3" * 9, "AKIA" + "D4" * 8],
)
def test_a_token_is_found_in_any_text(token):
    assert mask_credentials("", f"echo {token} | login") == "echo <secret> | login"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("max_tokens", "131072"),
        ("tokenizer", "meta-llama/Llama-3.1-8B"),
        ("hash_key", "sha256"),
        ("eos_token", "<|endoftext|>"),
        ("SGLANG_MAX_PREFILL_TOKEN", "131072"),
        ("bytes_per_token", "131072"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("ssl-keyfile", "/etc/tls/server"),
        ("PASSWORD_FILE", "/run/secrets/redis"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/google/account.json"),
        ("PWD", "/home/me/work"),
        ("extra", '{"hash_key": "sha256", "key": "layers", "cache_key": "prompt", "pad_token": 0}'),
        ("extra", '{"pass_config": {"post_grad_custom_post_pass": "my.passes.fuse"}}'),
        ("setup", 'hf auth login --token "$HF_TOKEN"; export A_TOKEN=${B:-} C_KEY=$(cat f)'),
        ("setup", "pip install git+https://me:${TOKEN}@host/x.git@v1 && sort --key=2 f"),
        ("setup", "docker login --password-stdin registry; docker run -u 1000:1000 x"),
        ("image", "docker://ubuntu:22.04@sha256:" + "ab" * 32),
        ("url", "http://node01:8000@0"),
    ],
)
def test_what_only_looks_like_one_stays_readable(name, text):
    assert mask_credentials(name, text) == text


def test_a_key_for_hashing_is_one_if_it_looks_generated():
    assert is_secret("hash_key", "9f86d081884c7d659a2feaa0c55ad015")


def test_no_shipped_topology_has_anything_masked():
    assert [plan.name for plan in shipped_plans() if mask_plan(plan) != plan] == []


def test_text_with_a_secret_is_written_so_that_it_is_read_back_the_same(monkeypatch):
    text, marker = "echo ${HOME} $$ $${X}; A_TOKEN=Hunter2x start $", Marker()
    template = as_template(marker.in_text("setup", text))
    assert "Hunter2x" not in template
    for name, value in marker.secrets.items():
        monkeypatch.setenv(name, value)
    assert read_text(f"!env {json.dumps(template)}", "t").value == text


def test_a_log_is_masked_in_every_spelling_and_across_its_pieces():
    secret = "pa'ss\"wö\\rd 9"
    log = f"{secret} {secret!r} {json.dumps(secret)} {json.dumps(json.dumps(secret))}".encode()
    pieces = [log[start : start + 3] for start in range(0, len(log), 3)]
    assert b"".join(mask_stream(pieces, [secret])) == mask(log, [secret])
    assert mask(log, [secret]).count(b"<secret>") == 4


def test_a_plain_word_is_masked_in_a_log_only_as_a_whole_word():
    assert mask("max_tokens=1 key='tokens'", ["tokens"]) == "max_tokens=1 key='<secret>'"


def test_one_error_names_every_variable_that_is_not_set():
    text = (
        'a: !env UNSET_A\nb: !env "${UNSET_B}:${PATH}"\nc: !public_env UNSET_C\nd: !env UNSET_A\n'
    )
    with pytest.raises(InputError) as caught:
        read_text(text, "t.yaml")
    (error,) = caught.value.diagnostics
    assert error.message == "$UNSET_A is not set"
    assert error.remedy.endswith("and also $UNSET_B, $UNSET_C.")
