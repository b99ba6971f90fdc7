"""Fixtures that keep the application in this process away from the network. Importing them turns them on."""

from ipaddress import ip_address

import pytest

from tests.support.hub_history import HubWithHistory
from tests.support.hub_server import running_hub


@pytest.fixture(autouse=True)
def dns(monkeypatch):
    """Names to addresses. It is the only resolver that these tests have."""
    names = {"127.0.0.1": ["127.0.0.1"]}

    def resolve(host):
        if host not in names:
            raise OSError("no such name")
        return [ip_address(text) for text in (names[host]() if callable(names[host]) else names[host])]

    monkeypatch.setattr("app.outbound.resolve", resolve)
    return names


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """The only Hub that this process can reach."""
    from huggingface_hub import constants

    monkeypatch.delenv("HF_TOKEN", raising=False)
    with running_hub(HubWithHistory) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
