"""Proves that the KV cache gets from prefill to decode, which health checks only fake."""

import functools
import itertools
import json
import os
import time
from collections.abc import Mapping

from orchestrator.adapters.engines.base import PromptTokens
from orchestrator.deploy.watching.probes import UNREADABLE, Probes, Problem
from orchestrator.progress.tasks import TaskGroup, for_each
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.plan import Process

REQUEST_SECONDS = 600  # the first request may compile kernels
COUNTER_SECONDS = 3  # metrics trail the answer
REQUESTS_TO_REACH_A_WORKER = 4
MOST_PAIRS = 64
PROMPT_WORDS = 300  # more than a block of any KV cache


def pass_a_request(probes: Probes) -> Problem | None:
    """Sends requests through each front end, and then straight to pairs of workers if it can."""
    before, prefilled, pairs = prompt_tokens(probes), _prefilled(probes), _pairs(probes)
    # The router picks the workers, so it takes a few tries to reach each.
    most = max(group.workers for group in probes.plan.groups)
    count = REQUESTS_TO_REACH_A_WORKER * most if most > 1 and not pairs else 1
    entries = probes.plan.entries

    def through_an_entry(number: int) -> Problem | None:
        entry = entries[number % len(entries)]
        problem = _complete(probes, entry, {}, is_counted=bool(before))
        return problem and Problem(problem.code, f"a request to {entry.url} failed: {problem.text}")

    count = max(count, len(entries))
    if problem := next(filter(None, for_each(through_an_entry, range(count)).values()), None):
        return problem
    return (
        try_pairs(probes)
        or (None if prefilled is None else _skipped_prefill(probes, prefilled, count))
        or transfer_since(probes, before)
    )


def try_pairs(probes: Probes) -> Problem | None:
    pairs = _pairs(probes)
    problems = for_each(lambda index: _try_pair(probes, *pairs[index]), range(len(pairs)))
    return next(filter(None, problems.values()), None)


def _prefilled(probes: Probes) -> float | None:
    """Counts prefill's requests so far, if the front end would also answer without prefill."""
    workers = (worker for worker in probes.plan.workers if worker.group.role == "prefill")
    servers = {server.name: server for worker in workers for server in worker.servers}
    if probes.reach_engine or not servers:
        return None
    pages = for_each(lambda name: probes.page(servers[name], "/metrics"), servers)
    counts = [probes.frontend.requests_served(probes.plan, page) for page in pages.values()]
    return None if None in counts else sum(filter(None, counts))


def _skipped_prefill(probes: Probes, before: float, sent: int) -> Problem | None:
    deadline = time.monotonic() + COUNTER_SECONDS
    while (now := _prefilled(probes)) is not None and now - before < sent:
        if time.monotonic() > deadline:
            text = f"decode answered {sent} requests, and prefill saw {now - before:.0f} of them"
            return Problem("no-transfer", text)
        time.sleep(0.1)
    return None


def _pairs(probes: Probes) -> list[tuple[Process, Process]]:
    """Gives every pair of a prefill and a decode worker or, of too many, one for each worker."""
    prefills, decodes = (
        [worker.leader for worker in probes.plan.workers if worker.group.role == role]
        for role in ("prefill", "decode")
    )
    count = len(prefills) * len(decodes)
    if count < 2 or not probes.reach_engine or not probes.engine.bootstrap_fields(prefills[0]):
        return []
    if count <= MOST_PAIRS:
        return list(itertools.product(prefills, decodes))
    in_turn = zip(itertools.cycle(prefills), itertools.cycle(decodes))
    return list(itertools.islice(in_turn, max(len(prefills), len(decodes))))


def _try_pair(probes: Probes, prefill: Process, decode: Process) -> Problem | None:
    pairing = probes.engine.bootstrap_fields(prefill)
    with TaskGroup() as tasks:
        # Decode's answer is the proof. Prefill would wait for minutes if decode had refused.
        tasks.start(functools.partial(_complete, probes, prefill, pairing, is_counted=False))
        if not (problem := _complete(probes, decode, pairing, is_counted=False)):
            return None
    route = f"from {prefill.name} on {prefill.host} to {decode.name} on {decode.host}"
    return Problem(problem.code, f"a request {route} failed: {problem.text}")


def _complete(
    probes: Probes, process: Process, more: Mapping[str, object], *, is_counted: bool
) -> Problem | None:
    plan, prompt = probes.plan, "The capital of France is"
    if is_counted:  # it must be long and new, so that no cache has it
        words = min(PROMPT_WORDS, (plan.context_length or 1 << 30) // 4)
        prompt = os.urandom(4).hex() + " the" * words
    body = {"model": plan.served_as, "prompt": prompt, **more}
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    try:
        reply = probes.ask(process, "/v1/completions", REQUEST_SECONDS, body | options)
        if reply.status != 200:
            return Problem("bad-status", f"HTTP {reply.status}: {reply.text[:500]}")
        has_tokens = json.loads(reply.text)["usage"]["completion_tokens"]
    except UNREADABLE as error:
        return Problem("bad-answer", f"no usable answer: {error}")
    return None if has_tokens else Problem("bad-answer", "it produced no token")


def prompt_tokens(probes: Probes) -> dict[str, PromptTokens]:
    """Reads each decode worker's counts, if its engine would also answer without a transfer."""
    if not (path := probes.engine.transfer_path):
        return {}
    decodes = {name: w.leader for name, w in probes.workers.items() if w.group.role == "decode"}
    counts = for_each(lambda n: probes.engine.prompt_tokens(probes.page(decodes[n], path)), decodes)
    return {name: found for name, found in counts.items() if found is not None}


def transfer_since(probes: Probes, before: Mapping[str, PromptTokens]) -> Problem | None:
    """One bad NIC spoils only its own worker, so each is judged alone."""
    deadline = time.monotonic() + COUNTER_SECONDS
    while (now := prompt_tokens(probes) if before else {}) and now == before:
        if time.monotonic() > deadline:
            text = "decode answered, but its metrics show no KV cache transfer"
            return Problem("no-transfer", text)
        time.sleep(0.1)
    for name in sorted(before.keys() & now.keys()):
        sent, computed = (new - old for new, old in zip(now[name], before[name], strict=True))
        if computed > sent:
            where = f"{name} on {probes.workers[name].leader.host}"
            share = f"only {sent:.0f} of {sent + computed:.0f} tokens were transferred"
            text = f"{where} answered, but computed the prompts itself: {share}"
            return Problem("no-transfer", text)
    return None


def unproven_transfer(probes: Probes) -> list[Diagnostic]:
    if not probes.engine.transfer_path or len(probes.plan.groups) < 2:
        return []
    if prompt_tokens(probes) or _prefilled(probes) is not None:
        return []
    message = "decode has no metrics of the KV transfer, and would also answer without one"
    return [Diagnostic("warning", "transfer-unproven", message, "Remove disable-log-stats.")]
