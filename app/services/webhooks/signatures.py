"""Whether a call to a trigger came from someone who has its secret. Header names are in lower case."""

import hashlib
import hmac
from collections.abc import Mapping

from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from app.core.webhooks import TriggerKind, decode_secret

_SECRET = "x-webhook-secret"
_HMAC = "x-hub-signature-256"
_STANDARD = "webhook-signature"

HOW_TO_SIGN = {
    TriggerKind.HUGGINGFACE: "Put the trigger's secret in the Hub webhook's Secret field, for X-Webhook-Secret.",
    TriggerKind.GITHUB: "Put the trigger's secret in the GitHub webhook's Secret field, for X-Hub-Signature-256.",
    TriggerKind.GENERIC: (
        "Sign as Standard Webhooks does, with a timestamp less than 5 minutes off, "
        "or send X-Hub-Signature-256: `sha256=` and the body's HMAC in hex."
    ),
}


def may_be_authentic(kind: TriggerKind, secret: str, headers: Mapping[str, str]) -> bool:
    """What can be told before the body is read."""
    if kind is TriggerKind.HUGGINGFACE:
        return _same(headers.get(_SECRET, ""), secret)
    return _HMAC in headers or is_standard(kind, headers)


def is_authentic(kind: TriggerKind, secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    if kind is TriggerKind.HUGGINGFACE:
        return may_be_authentic(kind, secret, headers)
    if is_standard(kind, headers):
        # Senders' libraries decode a secret that is base64, and take any other as it is.
        return any(_verifies(key, headers, body) for key in (decode_secret(secret), secret.encode()) if key)
    return _same(
        headers.get(_HMAC, "").lower(), f"sha256={hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()}"
    )


def is_standard(kind: TriggerKind, headers: Mapping[str, str]) -> bool:
    return kind is TriggerKind.GENERIC and _STANDARD in headers


def _verifies(key: bytes, headers: Mapping[str, str], body: bytes) -> bool:
    try:
        Webhook(key).verify(body, dict(headers), json_parse=False)
    except WebhookVerificationError:
        return False
    return True


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
