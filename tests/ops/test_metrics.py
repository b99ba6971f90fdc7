"""/metrics."""

from datetime import timedelta

from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import event, text, update

from app.core.hardware import Gpu
from app.db.base import utcnow
from app.db.models import Job, StageRun
from tests.support.deployment import REPOSITORY


def scrape(kiln):
    """By name without its prefix, and the values of the labels in the order of their names."""
    reply = kiln.client_as(None).get("/metrics")
    assert reply.status_code == 200
    samples = (sample for family in text_string_to_metric_families(reply.text) for sample in family.samples)
    return {(s.name.removeprefix("quantkiln_"), *(s.labels[k] for k in sorted(s.labels))): s.value for s in samples}


def test_metrics_follow_the_service(any_kiln):
    kiln = any_kiln
    artifact = kiln.finished_job()["artifact"]
    kiln.submit()
    kiln.work("quantize", error="out_of_memory")
    kiln.submit()
    card = Gpu(index=0, uuid="GPU-1", name="Card", memory_bytes=2**36, compute_capability="9.0")
    kiln.add_worker("verify", gpus=[card, card.model_copy(update={"uuid": "GPU-2"})])
    kiln.claim(kiln.add_worker("quantize", gpus=[card]))
    waiting = kiln.submit()
    with kiln.service.db.write() as session:
        session.execute(update(Job).where(Job.id == waiting).values(created_at=utcnow() - timedelta(days=1)))
        began = {"started_at": utcnow() - timedelta(seconds=90), "finished_at": utcnow()}
        session.execute(update(StageRun).where(StageRun.status == "succeeded").values(began))

    metrics = scrape(kiln)
    expected = {
        ("database_up",): 1,
        **{("jobs", status): 1 for status in ("queued", "running", "succeeded", "failed")},
        ("jobs", "cancelled"): 0,
        ("stages", "quantize", "queued"): 1,
        ("stages", "quantize", "running"): 1,
        ("stages", "verify", "queued"): 0,
        ("oldest_waiting_job_seconds", "verify"): 0,
        ("workers", "quantize", "busy"): 1,
        ("workers", "verify", "idle"): 2,
        ("gpus", "busy"): 1,
        ("gpus", "idle"): 1,
        ("recent_attempts", "out_of_memory", "quantize", "failed"): 1,
        ("stored_bytes", "checkpoints"): sum(file["size"] for file in artifact["files"] if file["path"] != "README.md"),
        ("pending_webhooks", "deliveries"): 0,
        ("http_requests_total", "create_job", "201"): 4,
        ("http_request_seconds_count", "create_job"): 4,
    }
    assert {name: metrics.get(name) for name in expected} == expected
    assert metrics["oldest_waiting_job_seconds", "quantize"] >= 86_400
    assert 90 <= metrics["recent_stage_seconds", "0.95", "verify"] < 150
    manual = (REPOSITORY / "docs" / "operations.md").read_text()
    families = text_string_to_metric_families(kiln.client.get("/metrics").text)
    assert [
        f.name for f in families if f.name.startswith("quantkiln_") and f.name.removesuffix("_created") not in manual
    ] == []


def test_no_caller_can_add_a_series(kiln):
    def series_after(*words):
        for word in words:
            for path in (f"/{word}", f"/v1/jobs/{word}", f"/dashboard/{word}", f"/dashboard/static/{word}"):
                kiln.client.get(path)
            kiln.client.request(word.upper(), "/v1/jobs")
        return {name for name in scrape(kiln) if "get_metrics" not in name}

    assert series_after("one") == series_after("two", "three")


def test_a_scrape_outlives_the_database(kiln):
    with kiln.service.db.write() as session:
        session.execute(text("ALTER TABLE workers RENAME TO gone"))
    metrics = scrape(kiln)
    assert (metrics["database_up",], ("jobs", "queued") in metrics) == (0, False)


def test_a_scrape_reads_no_large_table_whole(kiln):
    kiln.finished_job()
    scrape(kiln)
    queries = []
    event.listen(kiln.service.db.engine, "before_cursor_execute", lambda *call: queries.append(call[2:4]))
    scrape(kiln)
    with kiln.service.db.engine.connect() as connection:
        selects = [(sql, values) for sql, values in queries if sql.startswith("SELECT") and "LIMIT" not in sql]
        plans = [row[-1] for sql, v in selects for row in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", v)]
    assert {plan.split()[1] for plan in plans if plan.startswith("SCAN") and "COVERING INDEX" not in plan} == {
        "workers"
    }
