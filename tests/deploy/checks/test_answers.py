"""`up` calls a deployment ready only if its answers are not nonsense."""

import pytest

from orchestrator.deploy.live import LiveDeployment
from orchestrator.progress.events import Diagnosed
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.schema.sweep import QUESTIONS

JUMBLE = "的ъ ))ค## الÿ_{었 zxqῶ"


def right_answer(request):
    return next(answers[0] for ask, answers in QUESTIONS.items() if ask in str(request))


def sound(_, request):
    return right_answer(request), "stop"


def reasoning(_, request):
    if "messages" in request:
        return "<think>Let me work this out", "length"
    return right_answer(request), "stop"


def never_concludes(_, request):
    return "<think>Let me work this out", "length"


def thinks_without_tags(_, request):
    is_long_enough = request["max_tokens"] > 100
    return (right_answer(request), "stop") if is_long_enough else ("Step one: read", "length")


def base(_, request):
    return (JUMBLE, "length") if "messages" in request else (right_answer(request), "stop")


def small(_, request):
    return "Paris.", "stop"


def garbled(_, request):
    return JUMBLE, "length"


def fluent_nonsense(_, request):
    return "and of which the for his", "stop"


def status_of(fake):
    record = fake.controller.store.get("dsr1-fp4-disagg-tp8")
    with LiveDeployment(fake.controller, record) as live:
        return live.status()


@pytest.mark.parametrize(
    ("model", "warnings"),
    [
        *((model, []) for model in (sound, reasoning, thinks_without_tags, base)),
        (small, ["canary-doubtful"]),
        (never_concludes, ["canary-cut-off"]),
    ],
)
def test_a_model_that_makes_sense_is_ready(fake, model, warnings):
    fake.model = model
    fake.up(canary=True)
    assert status_of(fake).ready
    codes = [event.diagnostic.code for event in fake.events if isinstance(event, Diagnosed)]
    assert [code for code in codes if code.startswith("canary")] == warnings


def test_dummy_weights_are_not_asked_and_are_for_benchmarks_only(fake):
    fake.model = garbled
    fake.up({"flags.load-format": "dummy"}, canary=True)
    assert status_of(fake).benchmark_only == ["--load-format dummy"]


@pytest.mark.parametrize("model", [garbled, fluent_nonsense])
def test_nonsense_is_not_ready_and_stays_loaded_until_the_user_decides(fake, model):
    fake.model = model
    for _ in range(2):
        with pytest.raises(RunError, match=r"(?s)the canary failed.*--no-canary"):
            fake.up(canary=True)
    assert not status_of(fake).ready
    fake.up(canary=False)
    assert status_of(fake).ready
    assert sorted(fake.history) == ["start decode-0", "start prefill-0", "start router"]


def test_one_bad_worker_is_found_though_the_router_never_picks_it(fake):
    fake.model = lambda name, request: (garbled if name == "decode-1" else sound)(name, request)
    with pytest.raises(RunError, match="with decode-1 on"):
        fake.up({"decode.workers": 2}, canary=True)
    fake.up(canary=True, keeps_serving=True)
    with pytest.raises(RunError, match="the new workers get no requests"):
        fake.up({"decode.workers": 2}, canary=True, keeps_serving=True)
