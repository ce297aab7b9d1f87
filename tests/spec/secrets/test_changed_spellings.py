"""A secret stays hidden when a program or a shell shows it in another form, or only in part."""

import json

from orchestrator.spec.plan.secrets import mask, mask_message, secrets_of
from orchestrator.spec.secrets.marks import mask_credentials
from tests.support.plans import plan_of


def test_a_password_is_masked_where_a_log_has_it_in_a_url():
    log = "connecting to redis://:p%40ss%2Fw0rd@cache"
    assert mask(log, ["p@ss/w0rd"]) == "connecting to redis://:<secret>@cache"


def test_a_long_secret_is_masked_where_a_message_cuts_it_off():
    secret = "k3y-" + "a1b2" * 20
    plan = plan_of(f"env.STORE_PASSWORD={secret}")
    assert mask_message(plan, f'"{secret[:57]}..." was refused') == '"<secret>..." was refused'


def test_one_line_of_a_secret_with_several_lines_is_masked_in_a_log():
    lines = ["MIIEvQIBADANBgkqhkiG9w0B", "AQEFAASCBKcwggSjAgEAAoIB"]
    value = json.dumps("\n".join(lines))
    secrets = secrets_of(plan_of(f"env.TLS_PRIVATE_KEY={value}"))
    assert mask(f"cannot decode {lines[1]}", secrets) == "cannot decode <secret>"


def test_a_password_that_starts_with_a_dollar_is_no_variable_inside_single_quotes():
    assert mask_credentials("", "PGPASSWORD='$ecret99' psql") == "PGPASSWORD='<secret>' psql"
    assert mask_credentials("", 'PGPASSWORD="$ecret99" psql') == 'PGPASSWORD="$ecret99" psql'
