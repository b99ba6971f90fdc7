import io
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.vllm_cpu import vllm_command


@dataclass
class Finished:
    job: dict
    checkpoint: Path
    events: list

    @property
    def verification(self):
        return self.job["reports"]["verification"]

    @property
    def probes(self):
        return {probe["name"]: probe["status"] for probe in self.verification["probes"]}


@pytest.fixture(scope="module")
def service(start_up):
    """`quantkiln up`, verifying in real vLLM."""
    return start_up(QUANTKILN_VLLM=vllm_command()[0])


@pytest.fixture
def build(service, tmp_path):
    """Take a spec through the API and both pools, and download the result."""

    def run(spec):
        job = service.wait(service.submit(**spec), seconds=1100)
        assert job["status"] == "succeeded", f"{job['error']}\n{service.log(job['id'])[-6000:]}"
        archive = service.client.get(f"/v1/artifacts/{job['artifact']['id']}/archive")
        with tarfile.open(fileobj=io.BytesIO(archive.content)) as files:
            files.extractall(tmp_path / job["id"], filter="data")
        [config] = (tmp_path / job["id"]).rglob("config.json")
        assert job["reports"]["audit"]["passed"]
        if job["spec"]["verify"]:
            assert (job["reports"]["verification"]["engine"], job["reports"]["verification"]["passed"]) == (
                "vllm",
                True,
            )
        return Finished(job, config.parent, service.events(job["id"]))

    return run
