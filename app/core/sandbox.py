"""Run untrusted Python under bubblewrap: one process, with no network, nothing to write to and no view of the host.

RLIMIT_NPROC does not bind root, so a seccomp filter forbids new processes and threads instead. That also makes the
one process's memory limit a limit on the whole.
"""

import errno
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from app.core.errors import QuantkilnError

BWRAP_VARIABLE = "QUANTKILN_BWRAP"
MEMORY_BYTES = 4 * 2**30
_OUTPUT_BYTES = 2**20
_SYSTEM_PATHS = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/etc/ld.so.cache")

# Numbers on x86-64 and on AArch64. These make processes or threads, reach the kernel's keys or other namespaces,
# or hold memory that RLIMIT_AS does not count.
_FORBIDDEN_CALLS = {
    "clone": (56, 220), "fork": (57, None), "vfork": (58, None), "clone3": (435, 435), "io_uring_setup": (425, 425),
    "unshare": (272, 97), "setns": (308, 268), "ptrace": (101, 117), "process_vm_writev": (311, 271),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219), "bpf": (321, 280), "syslog": (103, 116),
    "perf_event_open": (298, 241), "socket": (41, 198), "socketpair": (53, 199), "memfd_create": (319, 279),
    "memfd_secret": (447, 447), "shmget": (29, 194), "msgget": (68, 186), "semget": (64, 190),
}  # fmt: skip
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# Without capabilities, not even root can raise a hard limit again.
_PRELUDE = """\
import resource
for name, limit in {limits!r}.items():
    current = resource.getrlimit(getattr(resource, name))[1]
    limit = limit if current == resource.RLIM_INFINITY else min(limit, current)
    resource.setrlimit(getattr(resource, name), (limit, limit))
exec(compile({source!r}, "<sandbox>", "exec"), {{"__name__": "__main__"}})
"""


@dataclass(frozen=True)
class SandboxResult:
    returncode: int | None  # None: it was stopped at its time limit.
    stdout: str
    stderr: str


def sandbox_available() -> bool:
    try:
        require_sandbox()
    except QuantkilnError:
        return False
    return True


def require_sandbox() -> None:
    """Start a sandbox and see that it holds, or say why it does not."""
    probe = "import os\ntry:\n    os.fork()\nexcept PermissionError:\n    print('confined')"
    result = run_sandboxed(probe, seconds=60)
    if result.stdout.strip() != "confined":
        raise _unavailable(result.stderr.strip().rpartition("\n")[2] or "its limits do not hold")


def run_sandboxed(source: str, stdin: bytes = b"", *, seconds: float, memory: int = MEMORY_BYTES) -> SandboxResult:
    """Run Python `source` with this interpreter and its installed packages."""
    bwrap = shutil.which(os.environ.get(BWRAP_VARIABLE) or "bwrap")
    if bwrap is None:
        raise _unavailable(f"{os.environ.get(BWRAP_VARIABLE) or 'bwrap'} was not found")
    limits = {"RLIMIT_AS": memory, "RLIMIT_FSIZE": _OUTPUT_BYTES, "RLIMIT_NOFILE": 64, "RLIMIT_CORE": 0}
    python = str(Path(sys.executable).resolve())
    program = [python, "-S", "-P", "-B", "-u", "-c", _PRELUDE.format(limits=limits, source=source)]
    with tempfile.TemporaryFile() as rules, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        rules.write(_seccomp_filter())
        rules.seek(0)
        command = [bwrap, *_confinement(python), "--seccomp", str(rules.fileno()), "--", *program]
        try:
            returncode = subprocess.run(
                command,
                input=stdin,
                stdout=out,
                stderr=err,
                env=_environment(),
                pass_fds=[rules.fileno()],
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            returncode = None
        except OSError as error:
            raise _unavailable(f"{bwrap} does not start ({error.strerror})") from None
        stdout, stderr = (os.pread(file.fileno(), _OUTPUT_BYTES, 0).decode(errors="replace") for file in (out, err))
    return SandboxResult(returncode, stdout, stderr)


def _confinement(python: str) -> list[str]:
    libraries = [f"{sys.base_prefix}/lib", f"{sys.base_prefix}/{sys.platlibdir}", sysconfig.get_path("stdlib")]
    visible = dict.fromkeys([*_SYSTEM_PATHS, *libraries, *_package_folders(), python])
    return [
        *("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"),
        *(word for path in visible for word in ("--ro-bind-try", str(Path(path).resolve()), path)),
        # There is no /proc, but the loader reads this link to find the libraries of a relocatable Python.
        *("--symlink", python, "/proc/self/exe"),
        *("--remount-ro", "/", "--chdir", "/"),
    ]


def _package_folders() -> list[str]:
    """Where packages are installed. The rest of sys.path, such as a checkout or the home folder, may hold secrets."""
    folders = dict.fromkeys(Path(entry).resolve() for entry in sys.path if entry)
    home = Path(os.environ.get("HOME", "/"))
    return [str(path) for path in folders if any(path.glob("*.dist-info")) and not home.is_relative_to(path)]


def _environment() -> dict[str, str]:
    return {
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": os.pathsep.join(_package_folders()),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "HOME": "/nonexistent",
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    }


def _seccomp_filter() -> bytes:
    """A classic BPF program over `struct seccomp_data`. A jump counts the instructions to skip."""
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
        raise _unavailable("it needs Linux on x86-64 or AArch64")
    column, architecture = _ARCHITECTURES[platform.machine()]
    calls = [number for numbers in _FORBIDDEN_CALLS.values() if (number := numbers[column]) is not None]
    load, jump_if_equal, jump_if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, refuse, x32_calls = 0x7FFF0000, 0x00050000 | errno.EPERM, 0x40000000
    program = [
        (load, 0, 0, 4),
        (jump_if_equal, 0, len(calls) + 3, architecture),
        (load, 0, 0, 0),
        (jump_if_at_least, len(calls) + 1, 0, x32_calls),
        *((jump_if_equal, len(calls) - index, 0, number) for index, number in enumerate(calls)),
        (answer, 0, 0, allow),
        (answer, 0, 0, refuse),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _unavailable(reason: str) -> QuantkilnError:
    return QuantkilnError(
        "sandbox_unavailable",
        f"Generated code runs only in a sandbox, and none can start here: {reason}.",
        f"Install bubblewrap on the verify worker (or set {BWRAP_VARIABLE}) and allow user namespaces there, "
        "or remove `evaluate` from the spec.",
        "evaluate",
    )
