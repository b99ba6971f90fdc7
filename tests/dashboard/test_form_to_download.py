"""A real model through `quantkiln up`, its real workers and Chromium, with no call to the API in between."""

import hashlib
import json
import tarfile
from pydoc_data.topics import topics

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import sign_in
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def test_from_the_form_to_the_download(start_up, page, tmp_path):
    service = start_up(OMP_NUM_THREADS=1)
    data = tmp_path / "topics.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))

    sign_in(page, service.url, service.key)
    page.get_by_role("link", name="New job").click()
    page.get_by_role("textbox", name="Model").fill(str(tiny_model("llama")))
    page.get_by_label("Upload").set_input_files(data)
    expect(page.locator("#upload-outcome")).to_contain_text("Uploaded topics.jsonl")
    typed = {
        "Samples": "8", "Tokens in each": "64", "Held-out samples": "2", "Held-out length": "64",
        "Top-1 agreement, at least": "0", "Requests at once": "1, 2", "Output tokens": "4",
    }  # fmt: skip
    for label, value in typed.items():
        page.get_by_label(label, exact=True).fill(value)
    expect(page.locator("#plan-state")).to_have_text("No problems")
    page.get_by_role("button", name="Start job").click()

    expect(page.locator("#log")).not_to_be_empty(timeout=600_000)
    page.get_by_role("button", name="Retry").wait_for(timeout=900_000)
    expect(page.locator("#verdict")).to_contain_text("Verified in transformers, not in vLLM")
    job = service.job(page.url.rpartition("/")[2])
    assert job["spec"]["calibration"]["dataset"].startswith("ds_")
    expect(page.locator("#figures")).to_contain_text(f"{job['reports']['verification']['perplexity_ratio']:.3f}")
    expect(page.get_by_role("img", name="Error per layer").locator(".point")).to_have_count(4)
    expect(page.get_by_role("img", name="Throughput").locator(".point")).to_have_count(2)
    shown = page.get_by_role("group", name="the serve command").text_content()
    assert shown.replace(" \\\n  ", " ") == job["serve_command"]

    page.get_by_role("link", name="Model card").click()
    expect(page.locator("#card blockquote")).to_contain_text("It has not been run in vLLM")
    manifest = {file["path"]: file["sha256"] for file in job["artifact"]["files"]}
    with page.expect_download() as whole:
        page.get_by_role("link", name="Download").click()
    with tarfile.open(whole.value.path()) as tar:
        assert {file.name: hashlib.sha256(tar.extractfile(file).read()).hexdigest() for file in tar} == manifest
    page.get_by_role("link", name="Files").click()
    with page.expect_download() as one:
        page.get_by_role("link", name="config.json", exact=True).click()
    assert one.value.suggested_filename == "config.json"
    assert hashlib.sha256(one.value.path().read_bytes()).hexdigest() == manifest["config.json"]

    welcome = service.output_of(next(iter(service.processes)))
    assert f"{service.url}/dashboard/" in welcome
    assert "quantkiln keys create" in welcome
