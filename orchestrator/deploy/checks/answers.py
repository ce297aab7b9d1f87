"""Asks a new deployment the canary's questions, so that nonsense is never called ready.

A sweep's canary judges a measurement, and is strict. This one decides whether a deployment may
serve, so it also lets through a base model, a small model and a model that is still reasoning.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from orchestrator.deploy.checks.canary import Round, ask_round
from orchestrator.deploy.fleet.http import Http, HttpError, Reply
from orchestrator.deploy.live import LiveDeployment
from orchestrator.progress.events import Progress
from orchestrator.progress.tasks import TaskGroup, for_each
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.plan import Process, Worker
from orchestrator.spec.plan.secrets import mask, secrets_of
from orchestrator.spec.schema.sweep import QUESTIONS, Canary, Question
from orchestrator.spec.target import Target

T = TypeVar("T")

SHORT_ANSWER_TOKENS = 32  # These are enough to show nonsense, and take about a second.
STALL_SECONDS = 50


class _Route(NamedTuple):
    """One way to put a question to the model."""

    name: str
    url: str
    http: Http


def check_endpoint(live: LiveDeployment) -> list[Diagnostic]:
    """Ask all the questions where clients will. An error means that the answers are nonsense."""
    if not _can_be_judged(live):
        return []
    entry = live.plan.entry
    route = _Route("the endpoint", entry.url, live.fleet[entry.host].http)
    return _with_progress(live, lambda: _judge(live, route))


def check_workers(live: LiveDeployment, workers: Sequence[Worker]) -> list[Diagnostic]:
    """Ask each worker one question directly, since a router may pass over the one that is broken.

    A worker that gets it wrong is asked the others. Only errors are returned.
    """
    routes = list(_direct_routes(live, workers)) if _can_be_judged(live) else []
    canary = _short(_canary_of(live))
    usual = [Question(ask=ask, answer=answers) for ask, answers in QUESTIONS.items()]
    first_question = canary.model_copy(update={"questions": (canary.questions or usual)[:1]})

    def check(index: int) -> list[Diagnostic]:
        route = routes[index]
        return _judge(live, route) if _ask(live, route, first_question).failure else []

    results = _with_progress(live, lambda: for_each(check, range(len(routes))))
    return [remark for remarks in results.values() for remark in remarks if remark.level == "error"]


def _can_be_judged(live: LiveDeployment) -> bool:
    """Dummy weights, other benchmark-only settings and mockers are known to give random text."""
    has_mockers = live.record.runs_no_model and bool(live.probes.frontend.simulator_module)
    return live.plan.sweep.canary.enabled and not live.plan.benchmark_only and not has_mockers


def _canary_of(live: LiveDeployment) -> Canary:
    """The simulator can answer only the usual questions."""
    return Canary() if live.record.simulated else live.plan.sweep.canary


def _short(canary: Canary) -> Canary:
    return canary.model_copy(update={"max_tokens": min(canary.max_tokens, SHORT_ANSWER_TOKENS)})


def _judge(live: LiveDeployment, route: _Route) -> list[Diagnostic]:
    """Ask for short answers first, and spend more time only on a model that seems wrong."""
    canary = _canary_of(live)
    chat = _ask(live, route, _short(canary))
    if not (chat.failure or chat.doubt):
        return []
    # Without the chat template, a base model can answer and a reasoning model answers at once.
    plain = _ask(live, route._replace(http=_without_chat(route.http)), _short(canary))
    right = max(_count(chat, "right"), _count(plain, "right"))
    if not (plain.failure or plain.doubt) or (right and not chat.failure):
        return []
    is_garbled = _count(chat, "garbled") and _count(plain, "garbled")
    if right and not is_garbled and not canary.questions:
        message = f"{route.name} got only {right} of the canary's {len(chat.answers)} answers right"
        remedy = "A small or base model may do so. Give it its own sweep.canary.questions."
        return [Diagnostic("warning", "canary-doubtful", message, remedy)]
    # A model that thinks aloud may not have come to its answers yet.
    last = chat if is_garbled or canary == _short(canary) else _ask(live, route, canary)
    if last.failure:
        return [Diagnostic("error", "canary-failed", mask(last.failure, secrets_of(live.plan)))]
    return [Diagnostic("warning", "canary-cut-off", last.doubt)] if last.doubt else []


def _count(asked: Round, grade: str) -> int:
    return sum(answer.grade == grade for answer in asked.answers)


def _ask(live: LiveDeployment, route: _Route, canary: Canary) -> Round:
    target = Target(route.url, live.plan.served_as, live.plan.api_key, stall_timeout=STALL_SECONDS)
    return ask_round(canary, target, route.http, f"on {route.name}")


def _without_chat(http: Http) -> Http:
    """Make the canary take the server for one that has no chat endpoint."""

    def request(url: str, timeout: float, api_key: str | None, body: Any) -> Reply:
        return Reply(404, "") if "/chat/" in url else http(url, timeout, api_key, body)

    return request


def _direct_routes(live: LiveDeployment, workers: Sequence[Worker]) -> Iterator[_Route]:
    """Yield a route to each of these workers that can be asked without the front end."""
    plan, probes = live.plan, live.probes
    if not probes.reach_engine or len(plan.workers) == len(plan.groups):
        return  # With one worker in each role, the endpoint's answers are theirs.
    if len(plan.groups) == 1:
        for leader in (worker.leader for worker in workers):
            node = live.fleet[leader.host]
            yield _Route(f"{leader.name} on {leader.host}", leader.url, node.http)
        return
    prefills, decodes = (
        [worker.leader for worker in workers if worker.group.role == role]
        or [worker.leader for worker in plan.workers if worker.group.role == role][:1]
        for role in ("prefill", "decode")
    )
    if workers and probes.engine.bootstrap_fields(prefills[0]):
        pairs = zip(itertools.cycle(prefills), itertools.cycle(decodes))
        for prefill, decode in itertools.islice(pairs, max(len(prefills), len(decodes))):
            yield _pair_route(live, prefill, decode)


def _pair_route(live: LiveDeployment, prefill: Process, decode: Process) -> _Route:
    """Do what the router does: send each request to both workers, and take decode's answer."""

    def request(url: str, timeout: float, api_key: str | None, body: Any) -> Reply:
        paired = body | live.probes.engine.bootstrap_fields(prefill)

        def ask_prefill() -> None:
            with contextlib.suppress(HttpError):  # Decode's answer will show the failure.
                own_url = prefill.url + url.removeprefix(decode.url)
                live.fleet[prefill.host].http(own_url, timeout, api_key, paired)

        with TaskGroup() as tasks:
            tasks.start(ask_prefill)
            return live.fleet[decode.host].http(url, timeout, api_key, paired)

    name = f"{prefill.name} on {prefill.host} with {decode.name} on {decode.host}"
    return _Route(name, decode.url, request)


def _with_progress(live: LiveDeployment, action: Callable[[], T]) -> T:
    """Run the action in the background, so that the caller sees progress and can cancel."""
    with live.reporter.steps() as show, TaskGroup() as tasks:
        running = tasks.start(action)
        while not running.done():
            show(Progress("asking the canary's questions"))
            time.sleep(0.05)
        return running.result()
