"""Quantkiln installed as users install it, away from this checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.steps import ROOT, SMALL_JOB
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow

UV = str(Path(sys.executable).with_name("uv"))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def built_wheel(folder):
    run(UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, so that what is tested is not the last commit."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
    ):
        run("git", *step, cwd=folder)
    return f"quantkiln @ git+{folder.as_uri()}"


@pytest.mark.parametrize(
    ("distribution", "recipe"),
    [(built_wheel, {"backend": "llmcompressor"}), (git_url, {"method": "nvfp4"})],
    ids=["wheel", "git"],
)
def test_an_installed_copy_runs_a_job_from_an_unrelated_folder(tmp_path, distribution, recipe):
    environment, elsewhere = tmp_path / "environment", tmp_path / "elsewhere"
    run(UV, "venv", "--quiet", "--python", sys.executable, environment)
    python = environment / "bin" / "python"
    run(UV, "pip", "install", "--quiet", "--python", python, "--no-deps", distribution(tmp_path / "distribution"))
    # The dependencies are borrowed. A folder named in a .pth file has its own .pth files ignored, this checkout's too.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    elsewhere.mkdir()
    (elsewhere / "spec.json").write_text(json.dumps({"model": str(tiny_model("llama")), **SMALL_JOB, **recipe}))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {
        "cwd": elsewhere,
        "env": variables | {"QUANTKILN_HOME": str(tmp_path / "home"), "QUANTKILN_VLLM": "none"},
    }

    assert run(python, "-c", "import app; print(app.__file__)", **options).startswith(str(packages))
    job = json.loads(run(environment / "bin" / "quantkiln", "run", "spec.json", "--output", "out", "--json", **options))
    assert (job["status"], job["reports"]["verification"]["engine"]) == ("succeeded", "transformers")
    assert (elsewhere / "out" / "model.safetensors").is_file()
    assert "transformers" in (elsewhere / "out" / "README.md").read_text()
