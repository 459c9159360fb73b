import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def reference():
    """The folder of published data and answers that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data (../shared/reference) are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def two_processes():
    """Run a script twice, with an address on loopback and a rank, for its last line of JSON."""

    def run(script, *arguments, devices=1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        commands = ([sys.executable, script, address, rank, *arguments] for rank in "01")
        processes = [subprocess.Popen(c, env=environment, stdout=subprocess.PIPE) for c in commands]
        try:
            return [json.loads(p.communicate(timeout=400)[0].splitlines()[-1]) for p in processes]
        finally:
            for process in processes:
                process.kill()

    return run
