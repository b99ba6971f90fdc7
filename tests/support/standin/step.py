"""Every stand-in step. It speaks the step protocol with the standard library alone, and so starts at once.

The spec's `metadata` directs it: `{"quantize": {"sleep": 2}}` is for the step named `quantize`. In order:

    print: TEXT     with $VARIABLES expanded
    daemon: true    leave a process behind that has left the session and ignores SIGTERM
    resumable: true leave a file in the resume folder, and say how many are there
    trace: FOLDER   leave a file there with this run's pid, request and environment
    kill_worker: true
    hold: PATH      wait until that file exists
    sleep: SECONDS
    size: BYTES     of the weights
    signal: NAME, or exit: STATUS, with no result
    fail: CODE      with `unless: PATH`, only while that file is missing
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

AUDIT = {"passed": True, "findings": []}
VERIFICATION = {
    "passed": True, "engine": "transformers", "engine_version": "0.0", "verified": "W4A16", "startup_seconds": 0,
    "perplexity": 11.0, "baseline_perplexity": 10.0, "perplexity_ratio": 1.1,
}  # fmt: skip


def weights_of(job_id, size=3000):
    return (hashlib.sha256(job_id.encode()).digest() * (size // 32 + 1))[:size]


def write_checkpoint(root, job_id, size=3000):
    files = {
        "checkpoint/config.json": b"{}",
        "checkpoint/model.safetensors": weights_of(job_id, size),
        "checkpoint/additional_chat_templates/tool use.jinja": b"",
        "evidence/weights.sha256": hashlib.sha256(weights_of(job_id, size)).hexdigest().encode(),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def daemonize(folder):
    if os.fork():
        os.wait()
        while not (folder / "daemon").exists():
            time.sleep(0.01)
        return
    os.setsid()
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (folder / "daemon").touch()
        time.sleep(600)
    os._exit(0)


def misbehave(orders, folder, request):
    if "print" in orders:
        print(os.path.expandvars(orders["print"]))
    if orders.get("daemon"):
        daemonize(folder)
    if orders.get("resumable"):
        saved = Path(request["resume_folder"])
        saved.mkdir(exist_ok=True)
        (saved / str(os.getpid())).touch()
        print(f"{len(list(saved.iterdir()))} saved")
    if "trace" in orders:
        trace = {"pid": os.getpid(), "cwd": str(Path.cwd()), "environment": dict(os.environ), "request": request}
        partial = Path(orders["trace"], f".{os.getpid()}")
        partial.write_text(json.dumps(trace))
        partial.rename(partial.with_name(f"{time.time_ns()}.json"))
    if orders.get("kill_worker"):
        import psutil

        psutil.Process().parent().parent().kill()
        time.sleep(600)
    while "hold" in orders and not Path(orders["hold"]).exists():
        time.sleep(0.02)
    time.sleep(orders.get("sleep", 0))


def main(folder):
    request = json.loads((folder / "request.json").read_text())
    name, root = folder.name.partition("-")[2], Path(request["workspace"]["root"])
    orders = request["spec"]["metadata"].get(name, {})
    print(f"stand-in {name} of {request['job_id']}")
    with (folder / "events.jsonl").open("a") as events:
        print(
            json.dumps({"type": "progress", "message": "Layer", "done": 1, "total": 2, "seconds_left": 5}), file=events
        )
    misbehave(orders, folder, request)

    failing = "fail" in orders and not ("unless" in orders and Path(orders["unless"]).exists())
    reports = {}
    if name == "quantize":
        write_checkpoint(root, request["job_id"], orders.get("size", 3000))
    elif name == "audit":
        reports["audit"] = AUDIT | {"passed": not failing}
    elif name == "verify":
        digest = hashlib.sha256((root / "checkpoint/model.safetensors").read_bytes()).hexdigest()
        assert digest == (root / "evidence/weights.sha256").read_text()
        reports["verification"] = VERIFICATION | {"passed": not failing}
    if "signal" in orders:
        os.kill(os.getpid(), signal.Signals[orders["signal"]])
    if "exit" in orders:
        sys.exit(orders["exit"])
    error = {"code": orders["fail"], "message": f"{name} was told to fail.", "hint": "Don't."} if failing else None
    (folder / "result.json").write_text(json.dumps({"reports": reports, "error": error}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
