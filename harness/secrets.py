"""Keeps credentials out of plans, logs and reports.

A secret is the login in a URL, or the value of a variable or setting whose name says that it is one.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"

_SHORTEST_SECRET = 6  # hiding a shorter value, such as "1", would shred the text around it

# These match a name in capitals, with "_" between its words and at each end.
_CREDENTIAL = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|CREDENTIALS?|AUTHORIZATION|SIGNATURE)\d*_"
    r"|(API|ACCESS|ACCOUNT|AUTH|ENCRYPTION|LICENSE|PRIVATE|SECRET|SIGNING|SSH)_?KEYS?\d*_"
    r"|_(ACCESS|API|AUTH|GH|GITHUB|HF|HUB)_?TOKEN"
    r"|_(AK|SK|PAT|AUTH)_$|._KEY_$|._PWD_$"
    r"|_(DB|FTP|MAIL|MYSQL|PROXY|REDIS|REGISTRY|SMTP|SSH|USER)_?PASS_$"
)
_TOKEN = re.compile(r"TOKEN\d*_")
_ABOUT_A_SECRET = re.compile(r"_(DIR|ENDPOINT|FILE|PATH|URI|URL)_$|_(ALLOW|DISABLE|ENABLE)_")

# An engine's "token" is mostly a piece of text: a count, a switch, or a marker such as <eos>.
_TEXT_TOKEN = re.compile(r"-?[\d.]{1,9}|true|false|none|<.*>", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[a-z_]{1,15}", re.IGNORECASE)

# Up to the last "@", since people leave "@" and "/" in a password unescaped. Digits after ":" may be a port.
_URL_LOGIN = r"""(?<=://)(?:[^\s/:"'\[]{0,256}:(?!\d+[/,'])[^\s"]{1,2048}|[^\s/"']{1,2048})(?=@)"""

# In a list of headers, or in a URL's query.
_PAIR = re.compile(r"([\w-]{1,64})=([^&,;]+)")

# pytest shortens a long value in a failed assertion to this many characters from each end.
_SHORTENED_HEAD, _SHORTENED_TAIL = 12, 13


def redact(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they may be shown."""
    pattern = secret_pattern(env)
    shown = {}
    for name, value in env.items():
        if _is_secret(name, value):
            shown[name] = HIDDEN
        else:
            shown[name] = hide(pattern, value)
    return shown


def redact_argv(argv: Sequence[str], env: Mapping[str, object]) -> list[str]:
    """Return a command as it may be shown: without the secrets of its own options, or those of ``env``."""
    pattern = secret_pattern(env, argv)
    shown = []
    for word, (option, value) in zip(argv, _options(argv), strict=True):
        if value and _is_secret(option, value):
            shown.append(word.removesuffix(value) + HIDDEN)
        else:
            shown.append(hide(pattern, word))
    return shown


def scrub(text: str, env: Mapping[str, object]) -> str:
    """Return the text without any URL's login, or any secret that ``env`` holds at any depth."""
    return hide(secret_pattern(env), text)


def scrub_nested(value: Any, env: Mapping[str, object]) -> Any:
    """Return a copy of dicts, lists and tuples with every string scrubbed. Other values stay as they are.

    Call this before serializing: scrubbing the serialized text could break its syntax.
    """
    return _hide_nested(secret_pattern(env), value)


def secret_pattern(env: Mapping[str, object], argv: Sequence[str] = ()) -> str:
    """Return a regular expression for the secrets of an environment and a command. No match spans lines.

    The supervisor applies it to a server's output, as bytes.
    """
    secrets = set(_secrets_in("", env))
    for option, value in _options(argv):
        secrets.update(_secrets_in(option, value))
    spellings = set()
    for secret in secrets:
        spellings.update(secret.splitlines())
        spellings.update([json.dumps(secret)[1:-1], repr(secret)[1:-1]])
        if len(secret) > _SHORTENED_HEAD + _SHORTENED_TAIL:
            spellings.add(f"{secret[:_SHORTENED_HEAD]}...{secret[-_SHORTENED_TAIL:]}")
        spellings.add(quote(secret, safe="", errors="replace"))
    # The longest first, since one secret may begin with another.
    ordered = sorted({spelling.strip() for spelling in spellings}, key=len, reverse=True)
    literals = [re.escape(spelling) for spelling in ordered if len(spelling) >= _SHORTEST_SECRET]
    return "|".join([*literals, _URL_LOGIN])


def _is_secret(name: str, value: str) -> bool:
    words = "_" + re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_") + "_"
    if _ABOUT_A_SECRET.search(words):
        return False
    if _CREDENTIAL.search(words):
        return True
    if not _TOKEN.search(words) or _TEXT_TOKEN.fullmatch(value):
        return False
    return words.endswith("TOKEN_") or not _PLAIN_WORD.fullmatch(value)


def _secrets_in(name: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(name, item)
    else:
        text = str(value)
        if _is_secret(name, text):
            yield text
        if name.upper().endswith("_PROXY"):  # it may lack a scheme, and has no path that could hold an "@"
            login = text.split("://", 1)[-1].rpartition("@")[0]
            yield from _passwords_in(login)
        for key, item in _PAIR.findall(text):
            if _is_secret(key, item):
                yield item
        for login in re.findall(_URL_LOGIN, text):
            yield from _passwords_in(login)
        yield from _secrets_in_json(text)


def _passwords_in(login: str) -> tuple[str, str]:
    password = login.partition(":")[2]
    return password, unquote(password)


def _secrets_in_json(text: str) -> Iterator[str]:
    if not text.startswith("{"):
        return
    try:
        settings = json.loads(text)
    except ValueError:
        return
    yield from _secrets_in("", settings)


def _options(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield for each word the option that it belongs to, and the value that it holds."""
    option = ""
    for word in argv:
        if word.startswith("--"):
            option, _, word = word.partition("=")
        yield option, word


def hide(pattern: str, text: str) -> str:
    """Return the text without what a `secret_pattern` matches."""
    return re.sub(pattern, HIDDEN, text)


def _hide_nested(pattern: str, value: Any) -> Any:
    if isinstance(value, str):
        return hide(pattern, value)
    if isinstance(value, Mapping):
        return {_hide_nested(pattern, key): _hide_nested(pattern, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide_nested(pattern, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_hide_nested(pattern, item) for item in value)
    return value
