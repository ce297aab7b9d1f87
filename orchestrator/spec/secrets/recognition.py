"""Recognises credentials by how they look, such as a token, a URL's password, or API_KEY=value."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MASK = "<secret>"  # What a reader sees in place of a secret.
MARK = "\x01"  # The character on both sides of a secret's placeholder. See `marks`.

# The patterns for names expect capitals, with an underscore between the words.
_SURE_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(REQUIREPASS|MASTERAUTH|AUTHORIZATION)$"
    r"|(API|ACCESS|PRIVATE|ACCOUNT|LICENSE)_?KEYS?$|(API|ACCESS|AUTH|BEARER)_?TOKENS?$"
)
_LIKELY_NAME = re.compile(r"(^|_)(TOKEN|KEY|AUTH|PAT|PASS|CREDS|COOKIE|PW)$|._PWD$")
# These names say where a secret is kept or how it is used, and do not hold the secret.
_HARMLESS_NAME = re.compile(
    r"(SECRET|PASSWORD|PASSWD|CREDENTIAL)S?_(FILE|PATH|DIR|NAME|ENV|STDIN|LENGTH|PROVIDER|TYPE)$"
    r"|(^|_)PUBLIC_KEY$|(^|_)(ALLOW|USE|NO)_(CREDENTIALS|AUTH)$"
)
# In these names, "token", "key" and "pass" are terms of machine learning or of data structures.
_OTHER_MEANING = re.compile(
    r"(^|_)(PER|EOS|BOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|BEGIN|END|FIRST|LAST|NEXT|MAX|MIN|NUM"
    r"|IMAGE|VIDEO|AUDIO|THINK|SPECIAL|DRAFT|INPUT|OUTPUT|NEW|PREFILL|DECODE)_TOKEN$"
    r"|(^|_)(HASH|SORT|ROUTING|PARTITION|SHARD|GROUP|PRIMARY|INDEX|LOOKUP|PREFIX|INPUT|OUTPUT|TEXT"
    r"|PROMPT|LABEL|METRIC|TOPOLOGY)_KEY$"
    r"|(^|_)(PRE|POST|CUSTOM|FORWARD|BACKWARD|FUSION|GRAD|ONE|TWO|SINGLE|MULTI|FIRST|SECOND)_PASS$"
)
# These values are a switch, a placeholder, a tokenizer's special token, or the path of a file.
_HARMLESS_VALUE = re.compile(
    r"(?i:\d?|true|false|yes|no|on|off|none|null|auto|empty|not set)|<[^ ]*>|\$\{\w+\}|\[[A-Z]+\]"
    r"|[~.]*(/[\w.-]+)+\.\w{2,5}"
)

# These are the formats of well-known API tokens, JSON Web Tokens and private keys.
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf_|sk-|gh[pousr]_)[A-Za-z0-9]{20}[\w-]*"
    r"|(?:sk-(?:proj|ant|svcacct|or)-|github_pat_|glpat-|nvapi-|xox[abp]-|AIza|pypi-Ag|dckr_pat_)"
    r"[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*PRIVATE KEY-----)?"
)
_VALUE = r"""(?:\\*"(?P<double>(?:[^"\\\n]|\\+[^"\\\n])*(?:\\"(?:[^"\\\n]|\\.)*?)??)\\*"(?!\w)
    |'(?P<single>[^'\n]*)'
    |(?P<bare>(?:[^\s"'\\;&,|]|,(?![\s"']|[\w.-]+[=:]))+))"""
_SCHEME = r"(?:(?:Bearer|Basic|Token)[ ]+)?"
_NAME = r"(?P<name>[A-Za-z_][\w.-]{0,99})"
# This matches NAME=value, "name": "value", and an HTTP header.
_ASSIGNMENT = re.compile(
    rf"""(?<![\w/$])(?<!\$\{{)
    (?={_NAME}\\*["']?(?:=|[ ]=[ ]|:[ ]|(?<=["'])[ ]?:)[ ]*{_SCHEME}{_VALUE})""",
    re.VERBOSE,
)
_OPTION = re.compile(rf"(?<!\S)(?=--{_NAME}[ ]+(?!-){_VALUE})", re.VERBOSE)
# In each of these patterns, the group `secret` matches a password.
_PASSWORDS = [
    # An image's digest and a worker's rank also follow an @, and must not count as a URL's host.
    re.compile(r"""://[^/\s:@"']{0,99}:(?P<secret>[^/\s"]{1,999})@(?!sha256:|\d+(?![\w.]))"""),
    re.compile(r"://(?P<secret>(?=[\w-]*\d)[\w-]{20,999})@"),
    re.compile(r"(?i:[?&](?:x-amz-|x-goog-)?sig(?:nature)?=)(?P<secret>[\w%+/=-]{12,})"),
    re.compile(r"\bBearer (?P<secret>(?=[\w.~+/-]*\d)[\w.~+/-]{8,}=*)"),
    re.compile(r"""\bcurl\b[^\n|;]{0,999}? (?:-u ?|--user )["']?[^\s:]+:(?P<secret>[^\s"']+)"""),
    re.compile(r"""\b(?:login|sshpass)\b[^\n|;]{0,999}? -p ?["']?(?P<secret>[^\s"']+)"""),
    re.compile(r"""\bredis-cli\b[^\n|;]{0,999}? -a ["']?(?P<secret>[^\s"']+)"""),
    re.compile(r"""\bwandb login (?:--\S+ )*["']?(?P<secret>\w{20,})"""),
]
_LONGEST_WORD = 15


class Credential(NamedTuple):
    """The position of a credential within a text."""

    start: int
    end: int
    kind: str  # A name such as TOKEN or REDIS_PASS, or empty if the credential is the whole text.


def is_secret(name: str, text: str) -> bool:
    """Return whether `text`, the value of the flag, variable or key `name`, holds a credential."""
    return bool(find_credentials(name, text))


@functools.lru_cache(maxsize=4096)  # The workers of a group share nearly all their words.
def find_credentials(name: str, text: str, is_nested: bool = False) -> tuple[Credential, ...]:
    """Return the positions of the credentials in `text`, in order and without overlaps.

    `name` is the flag, variable or key whose value is `text`. Set `is_nested` if `name` is a key
    inside a map, where names such as "key" and "auth" often hold no secret.
    """
    if _is_named_secret(name, text, is_nested=is_nested):
        return (Credential(0, len(text), ""),)
    credentials: list[Credential] = []
    for credential in sorted(_candidates(text), key=lambda span: (span.start, -span.end)):
        is_hidden = _is_hidden(text[credential.start : credential.end])
        if not is_hidden and (not credentials or credential.start >= credentials[-1].end):
            credentials.append(credential)
    return tuple(credentials)


def _candidates(text: str) -> Iterator[Credential]:
    """Yield every part of `text` that looks like a credential. The parts may overlap."""
    for match in (*_ASSIGNMENT.finditer(text), *_OPTION.finditer(text)):
        quoting = next(group for group in ("double", "single", "bare") if match[group] is not None)
        value = match[quoting].rstrip(")]}") if quoting == "bare" else match[quoting]
        if quoting != "single" and _is_reference(value):
            continue
        # A name in capitals is taken for an environment variable, and any other for a map's key.
        is_nested = match.re is _ASSIGNMENT and not match["name"].isupper()
        if _is_named_secret(match["name"], value, is_nested=is_nested):
            start = match.start(quoting)
            yield Credential(start, start + len(value), variable_for(match["name"]))
    for match in _TOKEN.finditer(text):
        yield Credential(*match.span(), "" if match[0] == text else "TOKEN")
    for pattern in _PASSWORDS:
        for match in pattern.finditer(text):
            if not _is_reference(match["secret"]):
                yield Credential(*match.span("secret"), "PASSWORD")


def _is_reference(value: str) -> bool:
    """Return whether `value` is a shell variable or command substitution, such as $TOKEN."""
    return bool(re.match(r"\$[{(]|\$[A-Za-z_]\w*$|`", value))


def _is_hidden(value: str) -> bool:
    """Return whether `value` already has a placeholder for a secret in it."""
    return MASK in value or MARK in value


def _is_named_secret(name: str, value: str, *, is_nested: bool) -> bool:
    """Return whether the whole of `value` is a credential, judging mainly by its `name`."""
    words = _words_of(name)
    if _HARMLESS_NAME.search(words) or _HARMLESS_VALUE.fullmatch(value) or _is_hidden(value):
        return False
    if _SURE_NAME.search(words):
        return True
    if not _LIKELY_NAME.search(words):
        return False
    if _OTHER_MEANING.search(words) or (is_nested and words == "KEY"):
        return looks_random(value) and not words.endswith("PASS")
    if words.endswith("TOKEN") and value.isdecimal():
        return len(value) > 9  # A shorter number is a count of tokens or a token's id.
    is_plain_word = re.fullmatch(r"[a-z_.]{1,15}", value)
    return not (is_nested and is_plain_word and words.endswith(("KEY", "AUTH")))


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str, *, is_sure: bool = False) -> bool:
    """Return whether a flag, variable or key with this name usually holds a credential.

    With `is_sure`, only clear names such as PASSWORD count, and vague ones such as X_KEY do not.
    """
    words = _words_of(name)
    is_likely = _LIKELY_NAME.search(words) and not _OTHER_MEANING.search(words) and not is_sure
    return bool(_SURE_NAME.search(words) or is_likely) and not _HARMLESS_NAME.search(words)


def _words_of(name: str) -> str:
    """Respell a name such as apiKey or api-key as API_KEY."""
    return variable_for(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def looks_random(text: str) -> bool:
    """Return whether `text` is one long mix of letters and digits, as a generated key is."""
    is_long_word = re.fullmatch(r"[A-Za-z0-9+=]{16,}|[\w+=-]{24,}", text)
    return bool(is_long_word and len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", text)) > 2)


def distinctive_secrets(secrets: Iterable[str]) -> list[str]:
    """Return the secrets that are unusual enough to search for in other text.

    A short word, a number or a path is left out, because other text may contain it by chance.
    """
    return [secret for secret in secrets if not _is_ordinary(secret)]


def _is_ordinary(text: str) -> bool:
    is_word = len(text) <= _LONGEST_WORD and re.fullmatch(r"[A-Za-z]*|[\d.:,]*", text)
    return len(text) < 6 or bool(is_word or re.fullmatch(r"(/[\w.-]+)+/?", text))


def variable_for(name: str) -> str:
    """Turn the name of a flag or key into a valid variable name, as api-key becomes API_KEY."""
    return re.sub(r"^(?=\d)|[^A-Z0-9]", "_", name.upper())
