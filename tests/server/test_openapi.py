import os
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.processes import running_server

# These would stop the other requests, or make each load the model again, or ask the hub for a model.
DISRUPTIVE = "^/(pause_generation|unload|update_weights_from_disk|api/pull|api/delete)$"


def test_schemathesis_provokes_no_server_error(tiny_path, tmp_path):
    with running_server(tiny_path, "-c", 256, "-t", 1) as server:
        paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
        chat = paths["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert chat["properties"]["n"] == {"type": "integer", "minimum": 1, "maximum": 128}
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks=not_a_server_error", "--phases=fuzzing", "--seed=1", "--request-timeout=120"]
        command += [f"--max-examples={os.environ.get('LLMRUN_TEST_EXAMPLES', 5)}", "--exclude-path-regex", DISRUPTIVE]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert httpx.get(f"{server.url}/status").json()["models"][0]["recoveries"] == 0
