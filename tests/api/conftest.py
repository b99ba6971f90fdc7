from tests.support.offline import dns, hub  # noqa: F401
