"""The secrets that this process knows, so that they can be taken out of whatever it writes."""

import os
import re
from urllib.parse import unquote

from app.core.redaction import is_secret_name
from app.settings import Settings, reveal

# A shorter value may well be an ordinary word, such as `postgres`. Inside a URL it is still hidden.
_SHORTEST = 12
_CREDENTIALS = ("PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_PASSWORD = re.compile(r"://[^:/@]*:(.+)@|[?&]password=([^&]+)")


def known_secrets(settings: Settings) -> list[str]:
    tokens = {reveal(secret) for secret in (settings.hf_token, settings.publish_token, settings.api_key)}
    names = (*_CREDENTIALS, *filter(is_secret_name, settings.step_env))
    others = {os.environ.get(name, "") for name in names}
    for url in (settings.database, settings.broker, settings.storage):
        for match in _URL_PASSWORD.finditer(url):
            password = match[1] or match[2]
            others |= {password, unquote(password)}
    return [*(token for token in tokens if token), *(value for value in others if len(value) >= _SHORTEST)]
