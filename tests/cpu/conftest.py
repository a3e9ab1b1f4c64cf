import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import nearfar


@pytest.fixture
def python():
    """Runs a script, given as text or as a path, in a new interpreter, and returns what it prints."""

    def run(script, *arguments, **environment):
        source = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
        environment = os.environ | {"PYTHONPATH": str(Path(nearfar.__file__).parents[1])} | environment
        done = subprocess.run(
            [sys.executable, *source, *arguments], env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
