"""Made-up secrets, a distinct one for each place in which a user can write one."""

import json
import re

CLUE = "hushed"  # Every secret has this word in it.


def leaks_in(outputs):
    """The secrets that each output shows, by the output's name."""
    leaks = {name: set(re.findall(rf"{CLUE}\w*", str(text))) for name, text in outputs.items()}
    return {name: sorted(secrets) for name, secrets in leaks.items() if secrets}


class Planted:
    """Writes a topology, a cluster file and options. Each secret is named for its place."""

    def __init__(self):
        self.variables = {}  # what `!env` reads
        self.secrets = {}  # by place

    def text(self, place):
        return self.secrets.setdefault(place, f"{CLUE}{place.title().replace(' ', '')}")

    def token(self, place):
        return "hf_" + self.text(place).ljust(34, "0")

    def url(self, place):
        return f"https://me:{self.text(place)}@index.invalid/simple"

    def env(self, place, template="{}"):
        """Neither the name of this variable nor its value looks like a secret."""
        name = "V_" + place.upper().replace(" ", "_")
        self.variables[name] = template.replace("{}", self.text(place))
        return f"!env {name}"

    def reaching(self, role):
        return [text for place, text in self.secrets.items() if place.startswith((role, "top"))]

    def topology(self, engine_file):
        return f"""
name: planted
extends: dsr1-fp4-disagg-tp8
description: Weights from {self.url("description")}
setup: |
  : pip install --index-url {self.url("setup url")} nothing
  export REDIS_PASS={self.text("setup export")} KEPT="${{HOME}}"
  : hf auth login --token {self.token("setup token")}
  : curl -H "Authorization: Bearer {self.text("setup header")}" -u me:{self.text("setup curl")}
wrapper: [env, {self.env("wrapper word", "A={}")}, DB_PASSWORD={self.text("wrapper pair")}]
env:
  PLAIN: {self.env("top env")}
  QUOTED: {self.env("top quoted", "{}'$x" + chr(92) + '"')}
  AS_JSON: {self.env("top json", '{"user": "me", "note": "{}"}')}
  REDIS_PASS: {self.text("top named")}
  INDEX: {self.url("top url")}
  STORE: {{bucket: b, access: [{{secret_key: {self.text("top map")}}}]}}
  REPLACED: {self.env("overridden")}
flags:
  api-key: {self.env("top key")}
  log-level: info
  config: {engine_file}
  hicache-storage-backend-extra-config:
    secret_key: {self.text("top flag map")}
    deep: {{items: [{self.env("top flag list", '{}"')}]}}
  model-loader-extra-config: '{{"password":"{self.text("top flag json")}","threads":8}}'
cases:
  - when: {{role: decode}}
    env: {{CASE: {self.env("decode case")}, COPY: !expr 'flag("download-dir") ~ "/x"'}}
prefill:
  setup: [": first", {self.env("prefill setup", ": {}")}]
  wrapper: [env, {self.env("prefill wrapper", "B={}")}]
decode:
  env: {{REPLACED: plain}}
  flags:
    download-dir: {self.env("decode flag")}
    lora-paths: [a=/a, {self.env("decode flag word", "b={}")}]
router:
  setup: {self.env("router setup", ": {}")}
  env: {{OWN: {self.env("router env")}}}
  flags: {{api-key: {self.env("top key")}, request-id-headers: [{self.env("router flag")}]}}
services:
  mooncake:
    config: {{password: {self.text("service config")}, other: {self.env("service config env", '{}"')}}}
  cache:
    command: [true, --requirepass, {self.text("service word")}, {self.env("service command")}]
    flags: {{label: {self.env("service flag")}}}
    env: {{OWN: {self.env("service env")}}}
    setup: ": {self.token("service setup")}"
    worker_env:
      GIVEN: {self.env("decode worker env")}
      CACHE: !expr '"redis://:{self.text("decode expression")}@" ~ address'
sweep:
  aiperf_args: [--header, {self.env("aiperf word", "X-Tenant:{}")}, --api-key, {self.text("aiperf key")}]
"""  # noqa: E501

    def engine_file(self):
        return f"admin-api-key: {self.text('engine file')}\n"

    def cluster(self, keys):
        env = "".join(f"  {name}: {value}\n" for name, value in keys.get("env", {}).items())
        others = "".join(f"{k}: {json.dumps(v)}\n" for k, v in keys.items() if k != "env")
        return f"""{others}
container_args:
  - --env
  - {self.env("container env", "C={}")}
  - --env=S3_SECRET={self.text("container pair")}
env:
{env}
  SITE: {self.env("top cluster env")}
  HTTPS_PROXY: {self.url("top cluster url")}
"""

    def overrides(self):
        return [
            f"decode.env.SET={self.env('decode option')}",
            f"decode.env.SET_URL={self.url('decode option url')}",
        ]

    def suite(self, base):
        return f"""
extends: {base}
variants:
  - {{name: a, env.VARIANT: {self.env("variant")}}}
  - {{name: b, decode: {{env: {{VARIANT: "{self.url("variant url")}"}}}}}}
matrix:
  env.AXIS: [{self.env("axis")}]
  env.AXIS_PASS: [{self.text("axis named")}]
"""
