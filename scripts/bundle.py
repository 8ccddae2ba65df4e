"""Builds the extension for Claude Desktop: `python3 run.py bundle`.

It holds only the bridge's source, so one file serves every platform. Claude Desktop's own uv fetches Python and the
pinned dependencies. The manifest names no Python runtime, since Claude Desktop would then look for one on the system.
"""

import argparse
import json
import runpy
import tomllib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

ROOT = Path(__file__).resolve().parent.parent
BRIDGE = ROOT / "bridge"
PACKAGE = BRIDGE / "queue_doctor_bridge"
_ENTRY_POINT = 'from queue_doctor_bridge.main import main\n\nmain(["--stay-up"])\n'


def build(path: Path) -> None:
    version = runpy.run_path(str(PACKAGE / "__init__.py"))["__version__"]
    manifest = json.loads(_text(BRIDGE / "manifest.json"))
    tools = [
        {key: tool[key] for key in ("name", "description")} for tool in json.loads(_text(PACKAGE / "read_tools.json"))
    ]
    sources = sorted([*PACKAGE.rglob("*.py"), PACKAGE / "read_tools.json", BRIDGE / "LICENSE"])
    files = {
        "manifest.json": json.dumps({**manifest, "version": version, "tools": tools}, indent=2),
        "pyproject.toml": _pyproject(version),
        manifest["server"]["entry_point"]: _ENTRY_POINT,
        **{source.relative_to(BRIDGE).as_posix(): _text(source) for source in sources},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(path, "w") as bundle:
        for name, text in files.items():
            # With no date, the same source gives the same bytes.
            entry = ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            bundle.writestr(entry, text, ZIP_DEFLATED)


def _pyproject(version: str) -> str:
    """It has no build system, so uv installs the dependencies and runs the source where it lies."""
    project = tomllib.loads(_text(BRIDGE / "pyproject.toml"))["project"]
    pins = [line for line in _text(BRIDGE / "constraints.txt").splitlines() if not line.startswith("#")]
    fields = {
        "name": project["name"],
        "version": version,
        "requires-python": project["requires-python"],
        "dependencies": pins,
    }
    return "[project]\n" + "".join(f"{key} = {json.dumps(value, indent=4)}\n" for key, value in fields.items())


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="run.py bundle", description="Builds the extension for Claude Desktop.")
    parser.add_argument("file", nargs="?", type=Path, default=ROOT / "dist/queue-doctor.mcpb")
    target = parser.parse_args().file
    try:
        build(target)
    except OSError as error:
        parser.exit(1, f"The bundle could not be built: {error}\n")
    print(f"Built {target}. Open it with Claude Desktop, which asks for the service's URL and a token.")
