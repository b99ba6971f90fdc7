"""Keeping secrets out of text that is logged, stored or shown."""

import re
from collections.abc import Iterable

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|KEY)(_|$)|PASSWORD")
# The password in a URL, and one of Quantkiln's own keys. Neither can span a quote, so JSON stays JSON.
_URL_PASSWORD = re.compile(r'(://[^\s:/@"\\]{0,256}:)[^\s/"\\]{1,512}@')
_API_KEY = re.compile(r"qk_[0-9a-f]{64}")


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _API_KEY.sub(REDACTED, _URL_PASSWORD.sub(rf"\1{REDACTED}@", text))
