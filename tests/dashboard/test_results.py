"""What the pages claim of a job is what was measured."""

import re

import pytest

from app.dashboard.charts import Chart, Point, Series
from app.dashboard.formats import prose, terminal_text
from app.services import leases
from tests.support.dashboard import full_reports, job_with, signed_in
from tests.support.kiln import NO_NEWS


def badges(html):
    """(tone, label) of each."""
    return re.findall(r'class="badge (\w+)">.*?</svg>(.*?)</span>', html)


def overview(kiln, job_id):
    reply = signed_in(kiln).get(f"/dashboard/jobs/{job_id}")
    assert reply.status_code == 200
    return reply.text


@pytest.mark.parametrize(
    ("changes", "badge", "words"),
    [
        ({}, ("good", "Verified"), "Verified in vLLM 0.26.0 on Test GPU"),
        ({"engine": "transformers"}, ("caution", "Transformers only"), "<code>engine: transformers</code>"),
        ({"verified": "weights only"}, ("caution", "Verified, weights only"), "Test GPU: weights only"),
        ({"verified": "W4A4, emulated"}, ("caution", "Verified, W4A4, emulated"), "Test GPU: W4A4, emulated"),
    ],
)
def test_only_a_full_verification_is_green(kiln, changes, badge, words):
    job_id = job_with(kiln, full_reports(**changes))
    html = overview(kiln, job_id)
    assert badges(html)[0] == badge
    assert words in html
    assert ("This command has not been verified" in html) == ("engine" in changes)
    for path in ("jobs", f"compare?job={job_id}"):
        assert badges(signed_in(kiln).get(f"/dashboard/{path}").text)[0] == badge


def test_a_skipped_gate_never_looks_passed(kiln):
    html = overview(kiln, kiln.finished_job(verify=None)["id"])
    assert badges(html) == [
        ("caution", "Not verified"),
        ("good", "Succeeded"),  # The quantize stage.
        ("neutral", "Skipped"),
        ("good", "Passed"),  # The audit.
        ("neutral", "Skipped"),
    ]
    assert html.count("Not measured") == 4


def test_a_benchmark_alone_is_not_a_verification(kiln):
    job_id = kiln.submit(verify=None, benchmark={})
    kiln.work("quantize")
    lease = kiln.claim(worker := kiln.add_worker("verify"))
    outcome = leases.Outcome(lease.reports | {"benchmark": full_reports()["benchmark"]}, None, None)
    with kiln.service.db.write() as session:
        leases.finish(session, kiln.settings, worker, lease, NO_NEWS, outcome)
    shown = badges(overview(kiln, job_id))
    assert (shown[0], shown[2]) == (("caution", "Not verified"), ("neutral", "Measured, without the gate"))


def test_a_probe_that_proved_nothing_is_named_in_the_verdict(kiln):
    probes = [
        {"name": "image", "status": "skipped", "detail": ""},
        {"name": "tool_calls", "status": "inconclusive", "detail": ""},
    ]
    html = overview(kiln, job_with(kiln, full_reports(probes=probes)))
    assert badges(html)[-2:] == [("neutral", "Skipped"), ("caution", "Inconclusive")]
    assert "Probes that proved nothing: image, tool calls." in html


def test_a_wrecked_checkpoint_shows_its_error_and_can_be_downloaded(kiln):
    nothing = dict.fromkeys(["perplexity", "perplexity_ratio", "top1_agreement", "kl_divergence"])
    job_id = job_with(kiln, full_reports(passed=False, limits=[], **nothing), "probe_failed")
    html = overview(kiln, job_id)
    assert badges(html)[0] == ("bad", "Failed")
    for words in ("The stage met probe_failed.", "Try something else.", "Download anyway"):
        assert words in html


def test_a_comparison_says_what_is_missing_and_what_is_not_comparable(kiln):
    elsewhere = full_reports(2)
    elsewhere["benchmark"]["gpu"] = "Other GPU"
    ids = [job_with(kiln, full_reports()), job_with(kiln, elsewhere), kiln.finished_job(verify=None)["id"]]
    html = signed_in(kiln).get("/dashboard/compare", params={"job": ids}).text
    row = re.search(r"Perplexity ratio</th>(.*?)</tr>", html, re.DOTALL)[1]
    assert re.findall(r">([^<]+)</td>", row) == ["1.100", "1.200", "not measured"]
    assert "different engines or hardware" in html
    assert "different source models" not in html


def test_older_jobs_keep_the_filter(kiln, monkeypatch):
    monkeypatch.setattr("app.dashboard.pages.job_list.PAGE_SIZE", 1)
    oldest, _, newest = (kiln.submit(metadata={"team": team}) for team in ("r&d", "search", "r&d"))
    client = signed_in(kiln)
    first = client.get("/dashboard/jobs", params={"q": "r&d", "status": "queued"}).text
    second = client.get("/dashboard/jobs" + re.search(r'href="(.*?)">Older', first)[1].replace("&amp;", "&")).text
    assert [re.findall(r'<tr id="(\w+)"', html) for html in (first, second)] == [[newest], [oldest]]


def test_points_land_where_the_axes_say():
    series = Series("a", [Point(16, 95, ""), Point(1, 0, ""), Point(4, 50, "")], 0)
    chart = Chart("", "", "", [series], str, logarithmic_x=True)
    assert chart.y_ticks == [0, 20, 40, 60, 80, 100]
    assert [at[:2] for at in chart.place(series)] == [("2.00%", "100.00%"), ("50.00%", "50.00%"), ("98.00%", "5.00%")]


def test_one_point_at_zero_is_still_a_chart():
    series = Series("a", [Point(1, 0, "")], 0)
    assert Chart("", "", "", [series], str, logarithmic_x=True).place(series)[0][:2] == ("50.00%", "100.00%")


def test_messages_and_logs_are_tidied():
    assert prose("Set `<b>` & go") == "Set <code>&lt;b&gt;</code> &amp; go"
    assert terminal_text("\x1b[32mok\x1b[0m\r\n10%\r100%\n") == "ok\n100%\n"
