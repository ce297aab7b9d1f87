import pytest

from tests.support.plans import errors_of, plan_of, process


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("concurrency / gpus", "64"),
        ("max(256, dispatch_tokens)", "256"),
        ("prefill.chunked_prefill_size // prefill.gpus", "8192"),
        ("next_power_of_two(isl + osl)", "16384"),
        ("round_up(100, gpus)", "104"),
        ("role ~ '-' ~ layout", "decode-DEP"),
        ("flag('stream-interval') + 1", "101"),
        ("1 if layout in ['TP', 'TEP'] or not mtp else 2", "1"),
    ],
)
def test_values(expression, value):
    assert process(plan_of(f"decode.env.A=!expr {expression}"), "decode-0").env["A"] == value


def test_text_without_the_tag_is_literal():
    assert process(plan_of("env.A=gpus * 2"), "decode-0").env["A"] == "gpus * 2"


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("concurency * 2", 'Did you mean "concurrency"'),
        ("decode.gpu", 'Did you mean "decode.gpus"'),
        ("concurrency / 3", "evaluates to 170.66"),
        ("concurrency // mtp", "512 // 0 cannot be computed"),
        ("context_length * 2", "none * 2 cannot be computed"),
        ("1 +", "is not an expression"),
        ("1,024", "is not an expression"),
        ("256 if mtp", "needs its else"),
        ("layout", "whole number"),
        ("9 ** 9 ** 9", "too large"),
        ("layout * 999999999999", "needs two numbers"),
        ("seq(1, 10 ** 12)", "limited to"),
        ("layout.__class__.__mro__", "only arithmetic"),
        ("layout.center(99)", "only arithmetic"),
        ("layout | center(99)", "only arithmetic"),
        ("range(9)", "no function range"),
        ("(" * 400 + "1" + ")" * 400, "nested too deeply"),
    ],
)
def test_a_bad_limit_is_one_error_at_its_own_key(expression, said):
    (error,) = errors_of(f"decode.limits.dispatch_tokens={expression}")
    assert error.origin.key == "decode.limits.dispatch_tokens"
    assert said in str(error)


def test_a_cycle_is_one_error_that_shows_the_chain():
    (error,) = errors_of("decode.limits.max_running_requests=dispatch_tokens * gpus")
    chain = "decode.dispatch_tokens -> decode.max_running_requests -> decode.dispatch_tokens"
    assert chain in error.message


def test_a_limit_that_needs_the_concurrency_says_how_to_give_one():
    assert "--conc" in errors_of("sweep.concurrency=null")[0].remedy


@pytest.mark.parametrize("form", [" ~ ".join, lambda parts: f"[{', '.join(parts)}]"])
def test_values_that_multiply_one_another_are_refused_before_they_are_made(form):
    texts = {n: form([f'flag("f{n - 1}")'] * 60) for n in range(1, 7)}
    changes = [
        f"flags.f0={'x' * 100}",
        *(f"flags.f{n}=!expr '{text}'" for n, text in texts.items()),
    ]
    assert any("limited to 524288 characters" in error.message for error in errors_of(*changes))


def test_many_large_values_share_one_limit():
    changes = [f"flags.f{n}=!expr seq(1, 60000)" for n in range(40)]
    assert any("over 4 MiB" in error.message for error in errors_of(*changes))
