"""Rate limits, and the cost of patterns."""

from pathlib import Path

import pytest

from app.core.model.anatomy import dissect
from app.core.model.folder import read_folder
from app.core.model.selection import select_modules
from app.core.plan import draft
from app.core.spec.recipe import Modules
from app.services import rates
from app.services.rates import RateLimitedError, RateLimits
from app.settings import Settings
from tests.support.kiln import open_kiln
from tests.support.shapes import shaped_model


def admitted(limits, count, caller="key", method="GET"):
    for number in range(count):
        try:
            limits.admit(caller, method)
        except RateLimitedError:
            return number
    return count


def test_a_bucket_holds_a_minutes_worth_and_fills_evenly():
    now = [0]
    limits = RateLimits(Settings(reads_per_minute=60, writes_per_minute=6), lambda: now[0])
    assert (admitted(limits, 99), admitted(limits, 99, method="POST"), admitted(limits, 99, "other")) == (60, 6, 60)
    now[0] += 5
    assert (admitted(limits, 99), admitted(limits, 99, method="POST")) == (5, 0)
    with pytest.raises(RateLimitedError) as refusal:
        limits.admit("key", "DELETE")
    assert refusal.value.headers == {"Retry-After": "5"}
    now[0] += 3600
    assert admitted(limits, 99) == 60


def test_zero_turns_a_limit_off():
    assert admitted(RateLimits(Settings(reads_per_minute=0), lambda: 0), 20_000) == 20_000


def test_the_defaults_leave_room_for_fifty_pollers_and_a_thousand_submissions():
    now = [0]
    limits = RateLimits(Settings(), lambda: now[0])
    assert admitted(limits, 1000, method="POST") == 1000
    for now[0] in range(300):
        assert admitted(limits, 50 * 4) == 200


def test_many_callers_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(rates, "MOST_BUCKETS", 3)
    limits = RateLimits(Settings(reads_per_minute=1), lambda: 0)
    assert [admitted(limits, 1, caller) for caller in "abcadab"] == [1, 1, 1, 0, 1, 0, 1]


def test_a_flood_shuts_out_only_its_sender(tmp_path):
    with open_kiln(tmp_path, reads_per_minute=2) as kiln:
        kiln.service.rates._clock = lambda: 0
        stranger, greedy = kiln.client_as(None), kiln.client_as("read")
        assert [stranger.get("/v1/jobs").status_code for _ in range(3)] == [401, 401, 429]
        *_, refusal = [greedy.get("/v1/jobs") for _ in range(3)]
        assert (refusal.status_code, refusal.json()["code"], refusal.headers["Retry-After"]) == (
            429,
            "rate_limited",
            "30",
        )
        assert kiln.client.get("/v1/jobs").status_code == 200
        assert [stranger.get("/metrics").status_code for _ in range(3)] == [200, 200, 429]
        assert {stranger.get(probe).status_code for probe in ("/healthz", "/readyz") * 3} == {200}


def pattern_problems(kiln, patterns):
    reply = kiln.client.post("/v1/plans", json=kiln.spec(modules={"ignore": patterns})).json()
    return {(problem["code"], problem["field"].rstrip(".0123456789")) for problem in reply["problems"]}


@pytest.mark.parametrize(
    ("patterns", "code"),
    [
        (["lm_head"] * 65, "invalid_value"),
        (["x" * 257], "invalid_value"),
        ([r"re:\pL{400}"], "invalid_pattern"),
        ([r"re:(.?){1000}"], "invalid_pattern"),
        ([r"re:(.*)\1"], "invalid_pattern"),
        (["re:" + "(.*)*" * 50 + "!"], "ignore_matches_nothing"),  # A backtracking engine would never get that far.
    ],
)
def test_costly_patterns_are_refused(kiln, patterns, code):
    assert pattern_problems(kiln, patterns) == {(code, "modules.ignore")}


def test_the_plan_refuses_patterns_that_run_past_their_time(kiln, monkeypatch):
    monkeypatch.setattr(draft, "PATTERN_SECONDS", -1)
    assert pattern_problems(kiln, ["down_proj"]) == {("invalid_pattern", "modules.ignore")}


def test_the_longest_honest_patterns_are_allowed(tmp_path):
    source = dissect(read_folder(Path(shaped_model(tmp_path, "qwen3_moe", layers=64, experts=2))))
    patterns = [rf"re:.*layers\.{layer}\.mlp\.experts\.\d{{1,3}}\.(gate|up)_proj$" for layer in range(63)]
    selection = select_modules(source, Modules(ignore=[*patterns, "*" * 247 + "down_proj"]))
    assert (len(selection.ignored), selection.problems) == (63 * 4 + 64 * 2, [])
