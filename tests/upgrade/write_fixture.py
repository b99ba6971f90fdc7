"""Write this version's fixture: a database and a store, and what the API said about them.

Run `python -m tests.upgrade.write_fixture` just before a release. Never write a released version's again.
"""

import hashlib
import json
import re
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import select

from app import __version__
from app.core.protocol import StepEvent
from app.db.base import Base
from app.services.keys import authenticate, revoke_key
from app.services.leases import Update
from app.services.sessions import open_session
from tests.support.deployment import REPOSITORY, Deployment
from tests.support.kiln import open_kiln
from tests.support.receiver import LOOPBACK, running_receiver
from tests.support.tiny_models import CONFIGS, tiny_model
from tests.webhooks.calls import SECRET, Endpoint, Trigger, send_due

FIXTURES = Path(__file__).with_name("fixtures")
TEXT = "".join(json.dumps({"text": f"Row {row} says that {row} squared is {row**2}."}) + "\n" for row in range(600))


def reading_of(reply):
    assert reply.status_code == 200, f"{reply.url}: {reply.text}"
    is_json = reply.headers["Content-Type"].startswith("application/json")
    return reply.json() if is_json else hashlib.sha256(reply.content).hexdigest()


def small_model(folder):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "tie_word_embeddings": True}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**CONFIGS["llama"] | sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_model("llama")).save_pretrained(folder)
    return str(folder)


def build_for_real(folder):
    """One job through the real workers, so that the checkpoint, the reports and the card are real."""
    with Deployment(folder) as site:
        site.start_api()
        for pool in ("quantize", "verify"):
            site.start_worker(pool, real_steps=True)
        dataset = site.client.post("/v1/datasets", params={"name": "squares.jsonl"}, content=TEXT).json()
        spec = {
            "model": small_model(folder / "small"),
            "calibration": {"dataset": dataset["id"], "samples": 8, "max_length": 64},
            "verify": {"samples": 4, "max_length": 32},
        }
        job = site.wait(site.submit(**spec, metadata={"team": "Forschung & Entwicklung ✓"}), 1200)
        assert job["verdict"] == "verified", job["error"]
        return job["id"]


def add_every_other_state(kiln, receiver, built):
    Endpoint(kiln, receiver.url)
    builder = kiln.add_worker("quantize")
    kiln.client.post(f"/v1/jobs/{built}/retry")  # Shares the first job's checkpoint.
    kiln.work("verify", error="quality_gate_failed")
    kiln.submit()
    kiln.expire(lease := kiln.claim(builder))
    kiln.reap(lease)
    kiln.work("quantize", error="out_of_memory")
    kiln.client.delete(f"/v1/artifacts/{kiln.finished_job(verify=None)['artifact']['id']}")
    kiln.client.post(f"/v1/jobs/{kiln.submit(method='nvfp4')}/cancel")
    receiver.replies.append((503, {}, b"Not now"))
    send_due(kiln.service)

    kiln.submit()
    progress = StepEvent(type="progress", message="Layer 1", done=1, total=2, seconds_left=30)
    steps = [{"name": "quantize", "status": "running"}]
    kiln.heartbeat(kiln.claim(builder), Update(steps, [("quantize", progress)], "Quantizing.\n"))
    assert Trigger(kiln, "generic").fire({})["job_id"]
    with kiln.service.db.write() as session:
        revoke_key(session, kiln.keys["read"])
        open_session(session, authenticate(session, kiln.keys["admin"]))
        assert [table for table in Base.metadata.sorted_tables if not session.execute(select(table)).first()] == []


def read_everything(kiln):
    replies = {}

    def get(path):
        replies[path] = reading_of(kiln.client.get(path))
        return replies[path]

    for job in get("/v1/jobs?limit=100")["data"]:
        for part in ("", "/events", "/logs", *(["/card"] if job["artifact"] else [])):
            get(f"/v1/jobs/{job['id']}{part}")
        if artifact := job["artifact"]:
            for part in ("", "/manifest", "/archive", *(f"/files/{quote(file['path'])}" for file in artifact["files"])):
                get(f"/v1/artifacts/{artifact['id']}{part}")
    for kind, children in {"datasets": None, "triggers": "firings", "webhook-endpoints": "deliveries"}.items():
        for item in get(f"/v1/{kind}")["data"]:
            get(path := f"/v1/{kind}/{item['id']}")
            for child in get(f"{path}/{children}?limit=100")["data"] if children else ():
                get(f"{path}/{children}/{child['id']}")

    routes = {path for path, methods in kiln.app.openapi()["paths"].items() if "get" in methods and "/v1/" in path}
    for route in routes - {"/v1/workers"}:  # Workers are not stored data.
        pattern = re.sub(r"\{.*?\}", "[^/]+", route)
        assert any(re.fullmatch(pattern, path.partition("?")[0]) for path in replies), f"Nothing reads {route}."
    return replies


def main(folder):
    (folder / "real").mkdir()
    built = build_for_real(folder / "real")
    home = folder / "real" / "home"
    with closing(sqlite3.connect(home / "quantkiln.db")) as database, database:
        for prefix in (sys.prefix, str(REPOSITORY), sys.base_prefix):  # Warnings name the libraries' files.
            database.execute("UPDATE log_chunks SET text = replace(text, ?, '...')", [prefix])
    settings = {"home": home, "local_roots": [folder], "webhook_allowed_networks": LOOPBACK}
    with open_kiln(folder, **settings) as kiln, running_receiver() as receiver:
        add_every_other_state(kiln, receiver, built)
        expected = {"keys": kiln.keys, "trigger_secret": SECRET, "replies": read_everything(kiln)}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))
    with closing(sqlite3.connect(home / "quantkiln.db")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "backup.db")])
    parts = {"expected.json": folder / "expected.json", "quantkiln.db": folder / "backup.db", "store": home / "store"}
    with tarfile.open(target := FIXTURES / f"{__version__}.tar.xz", "w:xz") as archive:
        for name, path in parts.items():
            archive.add(path, name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    print(f"Wrote {target} ({target.stat().st_size:,} bytes)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="quantkiln-fixture-") as scratch:
        main(Path(scratch))
