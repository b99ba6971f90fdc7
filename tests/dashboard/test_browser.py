"""The pages in Chromium. The test plays the workers, so that it can stop a job in any state."""

import json
import re
from urllib.parse import parse_qsl, quote

import pytest
from playwright.sync_api import expect

from app.core.protocol import StepEvent
from app.core.spec import parse_spec
from app.core.spec.files import decode_spec
from app.dashboard.access import Fields
from app.dashboard.presets import load_presets
from app.dashboard.spec_form import spec_of
from app.db.models import Job
from app.services.keys import revoke_key
from app.services.leases import Update
from tests.support.dashboard import full_reports, job_with
from tests.support.standin.model import blank_llama

pytestmark = pytest.mark.slow

# No slash and no dot, so that it can be a folder's name.
HOSTILE = "\"'><img data-injected src=x onerror=alert(1)><svg data-injected onload=alert(2)>{{7*7}}"
TEXT = "".join(json.dumps({"text": f"Row {row} of the text. " * 60}) + "\n" for row in range(1200)).encode()


def as_file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def report(kiln, lease, log, done):
    progress = StepEvent(type="progress", message="Layer", done=done, total=4, seconds_left=90)
    kiln.heartbeat(lease, Update([{"name": "quantize", "status": "running"}], [("quantize", progress)], log))


def test_the_plan_follows_the_form(kiln, page, site):
    page.get_by_role("link", name="New job").click()
    page.get_by_role("textbox", name="Model").fill(str(kiln.model))
    expect(page.locator("#plan")).to_contain_text("14 modules quantized")
    page.get_by_label("Modules").select_option("mlp_only")
    expect(page.locator("#plan")).to_contain_text("6 modules quantized")

    ignore = page.get_by_label("Leave alone")
    ignore.fill("no_such_module")
    expect(ignore).to_have_attribute("aria-invalid", "true")
    expect(ignore).to_have_accessible_description(re.compile("no_such_module"))
    expect(ignore).to_be_focused()
    ignore.fill("")
    expect(ignore).to_have_attribute("aria-invalid", "false")

    page.get_by_text("As YAML", exact=True).click()
    page.get_by_role("combobox", name="Method").select_option("fp8")
    expect(page.get_by_role("combobox", name="Bits")).to_be_hidden()
    page.get_by_role("combobox", name="Granularity").select_option("block")
    expect(page.get_by_role("complementary", name="Plan")).to_contain_text("Native on Hopper, Blackwell")
    page.get_by_role("combobox", name="Method").select_option("nvfp4")
    expect(page.get_by_label("Bits")).to_be_hidden()
    expect(page.get_by_role("group", name="the YAML")).to_contain_text("nvfp4")
    page.get_by_role("button", name="Copy the YAML").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    copied = decode_spec(page.evaluate("navigator.clipboard.readText()").encode())
    assert copied == parse_spec({"model": str(kiln.model), "method": "nvfp4", "modules": {"preset": "mlp_only"}})

    with page.expect_response("**/new/plan"):
        page.get_by_role("textbox", name="Model").press("Enter")
    assert kiln.client.get("/v1/jobs").json()["data"] == []


def test_a_browser_sends_each_preset_whole(page, site):
    sent = []
    page.route("**/new/plan", lambda route: (sent.append(route.request.post_data), route.abort()))  # Spares the Hub.
    for name, preset in load_presets().items():
        page.goto(f"{site}/new?preset={name}")
        expect(page.locator("#plan")).to_contain_text("The server did not answer")
        assert spec_of(Fields(parse_qsl(sent[-1], keep_blank_values=True))) == preset.spec


def test_a_job_is_followed_cancelled_retried_and_cloned(kiln, page, site):
    job_id = kiln.submit(priority=7)
    page.goto(f"{site}/jobs/{job_id}")
    expect(page.locator("#verdict")).to_contain_text("No quantize worker is running")

    worker = kiln.add_worker("quantize")
    lease = kiln.claim(worker)
    report(kiln, lease, "\nfirst line\n", 1)
    expect(page.locator("#stages")).to_contain_text("1 of 4 · about 1 min 30 s left")
    page.get_by_role("link", name="Save the log").focus()
    report(kiln, lease, "second line\n", 3)
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "3")
    assert page.locator("#log").text_content() == kiln.log(job_id)
    expect(page.get_by_role("link", name="Save the log")).to_be_focused()

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#verdict")).to_contain_text("Cancelling")
    kiln.finish(worker, lease, "cancelled")
    page.get_by_role("button", name="Retry").click()
    page.get_by_role("link", name=job_id).wait_for()
    assert kiln.job(page.url.rpartition("/")[2])["retry_of"] == job_id

    page.get_by_role("link", name="Clone").click()
    page.get_by_role("button", name="Start job").click()
    page.wait_for_url("**/jobs/job_*")
    jobs = kiln.client.get("/v1/jobs").json()["data"]
    assert [job["spec"] for job in jobs] == [kiln.job(job_id)["spec"]] * 3


def test_builds_are_found_and_compared_by_keyboard(kiln, page, site):
    ids = [job_with(kiln, full_reports(scale), metadata={"team": "search"}) for scale in (1, 2)]
    kiln.finished_job()
    page.reload()
    page.keyboard.type("/search\n")
    expect(page.get_by_role("checkbox")).to_have_count(2)
    for job_id in ids:
        page.get_by_label(f"Compare {job_id}").press("Space")
    kiln.submit(metadata={"team": "search"})
    expect(page.get_by_role("checkbox")).to_have_count(3)  # The ticks stay with their rows.
    expect(page.get_by_label(f"Compare {ids[1]}")).to_be_focused()
    page.get_by_role("button", name="Compare selected").press("Enter")
    expect(page.get_by_role("row", name="Perplexity ratio").get_by_role("cell")).to_have_text(["1.200", "1.100"])
    expect(page.get_by_role("img", name="Throughput").locator(".series")).to_have_count(2)


def test_an_open_page_leaves_when_its_key_is_revoked(kiln, page, site):
    with kiln.service.db.write() as session:
        revoke_key(session, kiln.keys["admin"])
    expect(page.get_by_label("API key")).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_switched(page, site):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    assert background() == light


def test_outside_text_stays_text_and_fits_a_narrow_screen(kiln, page, site):
    page.set_viewport_size({"width": 360, "height": 740})
    model = blank_llama(kiln.root / HOSTILE)
    job_id = kiln.submit(model=str(model), metadata={HOSTILE: f"</pre></textarea>{HOSTILE}"})
    worker = kiln.add_worker("quantize", versions={HOSTILE: HOSTILE})
    lease = kiln.claim(worker)

    def check(path, text=HOSTILE):
        if path:
            page.goto(site + path)
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("[data-injected], main img, main script, [href^=javascript]").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    check(f"/jobs/{job_id}")
    report(kiln, lease, f"</span></pre><script>alert(3)</script>{HOSTILE}\n", 1)
    check(None, "<script>alert(3)</script>")  # As it arrives on an open page.
    kiln.finish(worker, lease)
    probes = [{"name": "generation", "status": "passed", "detail": f"`{HOSTILE}`"}]
    reports = full_reports(gpu=HOSTILE, kernel=HOSTILE, sample=HOSTILE, notes=[HOSTILE], probes=probes)
    reports["audit"]["layers"][0]["worst_module"] = f"</title>{HOSTILE}"
    kiln.work("verify", reports=reports)
    with kiln.service.db.write() as session:
        session.get_one(
            Job, job_id
        ).card += f"\n{HOSTILE}\n\n<script>alert(4)</script>\n\n[a](javascript:alert(5)) ![b](x)"
    other = job_with(kiln, full_reports())
    fields = {"kind": "generic", "name": HOSTILE, "spec": kiln.spec(model=str(model))}
    trigger = kiln.client.post("/v1/triggers", json=fields).json()["id"]

    check(f"/jobs/{job_id}/card", "<script>alert(4)</script>")
    for tab in ("", "/files", "/log", "/spec"):
        check(f"/jobs/{job_id}{tab}")
    for path in ("/jobs", "/workers", "/triggers", f"/triggers/{trigger}", f"/compare?job={job_id}&job={other}"):
        check(path)
    check(f"/jobs?q={quote(HOSTILE)}")
    check(f"/jobs/{quote(HOSTILE)}")
    check(f"/new?clone={job_id}", "14 modules quantized")
    expect(page.get_by_role("textbox", name="Model")).to_have_value(str(model))
    page.goto(f"{site}/datasets")
    page.get_by_label("Upload a file").set_input_files(as_file(HOSTILE, TEXT))
    check(None, "Use in a job")


def test_a_bad_upload_says_why_and_changes_nothing(kiln, page, site):
    page.goto(f"{site}/new")
    page.get_by_label("Upload").set_input_files(as_file("empty.jsonl", b"\n"))
    refusal = kiln.client.post("/v1/datasets?name=empty.jsonl", content=b"\n").json()["detail"]
    expect(page.locator("#upload-outcome")).to_contain_text(refusal.replace("`", ""))
    expect(page.get_by_role("combobox", name="Data set")).to_have_value("")
