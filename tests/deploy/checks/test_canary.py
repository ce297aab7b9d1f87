"""How the canary asks its questions and grades the answers."""

import json

import pytest

from orchestrator.deploy.checks.canary import ask_round, grade
from orchestrator.deploy.fleet.http import Reply, from_here
from orchestrator.spec.schema.sweep import Canary
from orchestrator.spec.target import Target
from tests.support.streams import ScriptedServer


@pytest.mark.parametrize(
    ("reasoning", "content", "was_cut", "expected"),
    [
        ("", "17 + 25 = **42**.", False, "right"),
        ("", "\\boxed{42.0}", False, "right"),
        ("", "It is 32.", False, "wrong"),
        ("", "It is 420, or 0.42, or 42.5", False, "wrong"),
        ("", "-42, or 42,000, or 1,042", False, "wrong"),
        ("", "It is not 42.", False, "wrong"),
        ("", "The sum isn't **42**, it's 32.", False, "wrong"),
        ("", "32, rather than 42", False, "wrong"),
        ("", "42 is not the answer", False, "wrong"),
        ("", "42? No, 32.", False, "wrong"),
        ("", "It is 42, not 32.", False, "right"),
        ("", "Not 32 but 42", False, "right"),
        ("", "That is not hard: 42. 42 is not prime.", False, "right"),
        ("", "- 42", False, "right"),
        ("", "", False, "wrong"),
        ("", "Let me tell you a story about", True, "wrong"),
        ("", "<think>42? No.</think>It is 32.", False, "wrong"),
        ("", "It may be 32.</think>42", False, "right"),
        ("17 plus 25 is 42, let me check", "", True, "right"),
        ("", "<think>The user wants a sum, so", True, "cut off"),
        ("The user wants a sum, so", "", True, "cut off"),
        ("", "42 的ъ ค ال 었", False, "garbled"),
        ("", "Okay, so the user is asking me", True, "cut off"),
        ("", "42 " + "the of and a to " * 14, True, "garbled"),
        ("", "42 xq!!z kfjw qpzm ]] jjwk", True, "garbled"),
        ("", "| sum |\n|" + "-" * 30 + "|\n| 42.000000000000000 |", False, "right"),
        ("!" * 500, "", True, "garbled"),
        ("", "答えは 42 です。Answer", False, "right"),
    ],
)
def test_grades(reasoning, content, was_cut, expected):
    assert grade(["42"], reasoning, content, was_cut=was_cut) == expected


def test_a_base_model_is_asked_through_completions_and_one_slip_in_five_is_allowed():
    def base_model(body):
        status, text = (
            (400, "{}") if "messages" in body else (200, json.dumps({"choices": [answer]}))
        )
        return [f"HTTP/1.1 {status} .\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()]

    with ScriptedServer(base_model) as server:
        answer = {"text": "Paris 42 Tuesday cold"}
        assert ask_round(Canary(), Target(server.url, "m"), from_here, "now").failure == ""
        answer = {"text": "Paris 42 Tuesday"}
        assert (
            "2 of 5 answers"
            in ask_round(Canary(), Target(server.url, "m"), from_here, "now").failure
        )


@pytest.mark.parametrize("finish", ["length", "max_tokens"])
def test_a_thought_that_was_cut_off_is_not_wrong_by_either_name(finish):
    choice = {"message": {"content": "<think>Let me see"}, "finish_reason": finish}
    reply = Reply(200, json.dumps({"choices": [choice]}))
    found = ask_round(Canary(), Target("http://a", "m"), lambda *_: reply, "now")
    assert (bool(found.failure), bool(found.doubt)) == (False, True)
