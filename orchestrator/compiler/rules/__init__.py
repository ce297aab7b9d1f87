"""Checks a draft plan against the rules, each of which reports one kind of mistake.

To add a rule that holds for every engine, write a function with the `@rule` decorator in one of
this package's modules, and run `scripts/generate-docs`. The function's docstring says what is wrong
and then why that matters. Users read it in the manual and in `orch explain CODE`. A rule for one
engine or one front end belongs to that adapter's `own_rules`.
"""

from collections.abc import Iterator

from orchestrator.adapters.frontends import FRONTENDS, frontend_of
from orchestrator.compiler.rules import engine_files, general, model, spelling
from orchestrator.spec.diagnostics import Diagnostic, Origin, suggest
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.rules import Draft, Rule, rules_in

GENERAL_RULES = rules_in(general, spelling, engine_files, model)


def rules_for(plan: Plan) -> list[Rule]:
    """Return the general rules, followed by those of the plan's engine and of its front end."""
    frontend = frontend_of(plan)
    return GENERAL_RULES + frontend.engine.rules() + frontend.own_rules


def check_rules(draft: Draft) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each finding of each rule that the topology does not waive.

    A code under `waive` that names no rule is an error too.
    """
    rules = {rule.code: rule for rule in rules_for(draft.plan)}
    waived = set()
    for layer in (*draft.topology.files, *draft.topology.overrides):
        for index, code in enumerate(layer.spec.waive):
            waived.add(code)
            if code not in rules and not _is_rule_of_a_frontend(code):
                remedy = suggest(code, rules) or "docs/reference/rules.md lists the codes."
                where = layer.node.origin("waive", index)
                yield Diagnostic("error", "bad-value", f'"{code}" is not a rule', remedy, where)
    for code, rule in rules.items():
        if code in waived:
            continue
        for finding in rule.check(draft):
            level = finding.level or rule.level
            origin = finding.origin
            if origin and origin.key.startswith("cases."):  # A case's index tells a reader nothing.
                origin = Origin(origin.file, origin.line)
            yield Diagnostic(level, code, finding.message, finding.remedy, origin, rule.source)


def _is_rule_of_a_frontend(code: str) -> bool:
    # A recipe may waive a rule of one front end, and then be run behind another front end.
    return any(rule.code == code for frontend in FRONTENDS.values() for rule in frontend.own_rules)
