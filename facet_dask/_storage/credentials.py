"""Keeping the credentials of a URL and of its storage options out of any text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

_URL_USER = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|cred|sas|connection|cookie|header", re.I)


def bare_urls(text: str) -> str:
    """The text with its URLs stripped of user, password and query."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    parts = urlsplit(url)
    password = parts.password or ""
    for secret in filter(None, [password, unquote(password), parts.query, *_secrets(options)]):
        text = text.replace(secret, "***")
    return bare_urls(text)


def _secrets(options: Mapping[str, Any], *, secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        sensitive = secret or bool(_SECRET_NAME.search(name))
        if isinstance(value, dict):
            yield from _secrets(value, secret=sensitive)
        elif sensitive and isinstance(value, str):
            yield value
