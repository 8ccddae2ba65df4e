"""Run queue-doctor from a clone, on a machine that has only Python.

    python3 run.py test [pytest arguments]   all tests
    python3 run.py lint                      ruff, mypy and import-linter
    python3 run.py bench                     the benchmarks
    python3 run.py soak [--help]             days of healthy life, which must raise no warning
    python3 run.py docs                      regenerate the references, and pin new public names
    python3 run.py bundle [FILE]             build the extension for Claude Desktop, dist/queue-doctor.mcpb
    python3 run.py demo                      or any other queue-doctor command

The first run installs the pinned dependencies into .venv.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / "bin"
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy", "--strict"], ["lint-imports"])


def install(extra: str) -> None:
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    # The path is part of it, because a virtual environment stops working when it is moved.
    digest = hashlib.sha256(recipe + bytes(ROOT)).hexdigest()[:16]
    if any((VENV / f"installed-{name}-{digest}").exists() for name in (extra, "dev")):
        return
    print("Installing dependencies into .venv (first run only)...", file=sys.stderr)
    if subprocess.call([sys.executable, "-m", "venv", "--clear", VENV], stdout=sys.stderr):
        sys.exit("Python could not make a virtual environment. On Debian or Ubuntu: apt install python3-venv")
    pip = [str(BIN / "pip"), "install", "--quiet", "--disable-pip-version-check", "-c", "constraints.txt"]
    if subprocess.call([*pip, "-e", f".[{extra}]"], cwd=ROOT, stdout=sys.stderr):
        sys.exit("pip could not install the dependencies; its message is above.")
    (VENV / f"installed-{extra}-{digest}").touch()


def become(program: str, *arguments: str) -> None:
    # Replacing this process lets Ctrl-C and SIGTERM reach the program that has servers to stop.
    os.execv(BIN / program, [str(BIN / program), *arguments])


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("queue-doctor needs Python 3.11 or later.")
    if not arguments:
        sys.exit(__doc__)
    command, *rest = arguments
    if command == "bundle":
        # It needs nothing installed, so that it also runs on macOS and Windows.
        sys.exit(subprocess.call([sys.executable, ROOT / "scripts/bundle.py", *rest]))
    if command not in ("test", "lint", "bench", "soak", "docs"):
        install("demo")
        become("queue-doctor", *arguments)
    install("dev")
    os.chdir(ROOT)
    if command == "test":
        # Tests start hundreds of processes. Where Python is told to write no bytecode, each would compile the source.
        subprocess.call([BIN / "python", "-m", "compileall", "-q", "service", "bridge"])
        # Most of the time is spent waiting for servers and workers.
        become("pytest", "-n", "3", "--dist", "loadfile", "--max-worker-restart", "0", *rest)
    if command == "bench":
        become("python", "-m", "tests.benchmarks", *rest)
    if command == "soak":
        become("python", "-m", "tests.soak", *rest)
    if command == "docs":
        subprocess.check_call([BIN / "python", "scripts/references.py"])
        become("python", "scripts/surface.py")
    sys.exit(max(subprocess.call([BIN / linter, *flags]) for linter, *flags in LINTERS))


if __name__ == "__main__":
    main(sys.argv[1:])
