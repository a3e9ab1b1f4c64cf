"""Every kernel compiles for Hopper and Ampere, to the instructions and the shared memory that it is meant to."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nearfar.engines.gpu

PACKAGE = Path(nearfar.engines.gpu.__file__).parent
# sm_89 runs the instructions of sm_80 with less shared memory than any other card, so the second has its limit.
CARDS = {90: 232_448, 80: 101_376}


def kernel_names():
    """A kernel is a function that asks which program it is."""
    functions = (part for path in PACKAGE.rglob("*.py") for part in path.read_text().split("\ndef ")[1:])
    return {function.partition("(")[0] for function in functions if "tl.program_id(" in function}


@pytest.mark.parametrize(("capability", "shared_bytes"), CARDS.items())
def test_every_kernel_compiles(capability, shared_bytes):
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, str(capability), str(shared_bytes)]
    binaries = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    assert {binary["name"] for binary in binaries} == kernel_names()
    for binary in binaries:
        name, ptx = binary["name"], binary["ptx"]
        assert binary["shared_bytes"] <= shared_bytes, name
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)\b", ptx), f"{name} has a floating-point atomic"
        assert "tf32" not in ptx, name
        assert ("mma." in ptx) == ("product" in name), name
    # A wide tile is fast only while Triton keeps each thread's pairs in its own registers.
    plain = {binary["name"]: binary for binary in reversed(binaries)}
    for name in ("direct_pairs", "direct_slopes", "spread_shares"):
        assert plain[name]["shared_bytes"] == 0
        assert "shfl." not in plain[name]["ptx"]
    assert plain["sum_exponentials"]["shared_bytes"] == 0
