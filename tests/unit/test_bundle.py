"""The bridge as it is shipped without the service: its own distribution, and the extension for Claude Desktop."""

import asyncio
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from zipfile import ZipFile

import mcp

import queue_doctor_bridge

ROOT = Path(__file__).parents[2]


def project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


def pins(directory):
    lines = (directory / "constraints.txt").read_text().splitlines()
    return {line.split()[0] for line in lines if not line.startswith("#")}


def test_the_bridge_alone_is_the_one_that_the_whole_project_tests():
    bridge, whole = project(ROOT / "bridge"), project(ROOT)
    assert queue_doctor_bridge.__version__ == whole["version"]
    assert bridge["scripts"].items() <= whole["scripts"].items()
    assert set(bridge["dependencies"]) <= set(whole["dependencies"])
    assert pins(ROOT / "bridge") <= pins(ROOT), "Renew bridge/constraints.txt, as its first lines say."
    pinned = {pin.split("==")[0] for pin in pins(ROOT / "bridge")}
    assert {dependency.split(">=")[0] for dependency in bridge["dependencies"]} <= pinned
    assert not pinned & {"psycopg", "starlette", "uvicorn"}


def test_the_unpacked_bundle_serves_its_tools_and_explains_a_bad_url(tmp_path):
    subprocess.run([sys.executable, "-S", ROOT / "run.py", "bundle", tmp_path / "built.mcpb"], check=True)
    with ZipFile(tmp_path / "built.mcpb") as bundle:
        bundle.extractall(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["user_config"]["token"]["sensitive"]
    assert {dependency.split()[0] for dependency in project(tmp_path)["dependencies"]} == pins(ROOT / "bridge")

    # A host leaves the placeholder in place for a blank field that has no default.
    typed = {"url": "queue-doctor.test", "token": "secret-token"}
    values = {
        f"${{user_config.{name}}}": typed[name] if field["required"] else field["default"]
        for name, field in manifest["user_config"].items()
    }
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=[str(tmp_path / manifest["server"]["entry_point"])],
        env={name: values[value] for name, value in manifest["server"]["mcp_config"]["env"].items()},
    )

    async def use():
        async with mcp.Client(server) as client:
            return (await client.list_tools()).tools, await client.call_tool("diagnose", {})

    tools, result = asyncio.run(use())
    assert [tool.name for tool in tools] == [tool["name"] for tool in manifest["tools"]]
    assert result.is_error
    [mistake] = [line for line in result.content[0].text.splitlines() if "QUEUE_DOCTOR_" in line]
    assert "QUEUE_DOCTOR_URL: write it as https://host" in mistake
    assert "secret-token" not in result.content[0].text
