import os
import subprocess
import sys
import textwrap
from collections.abc import Callable

import pytest


@pytest.fixture
def kernel_calls(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """The passes that the compiled kernels have run since the test began."""
    from lightning_kan.kan.cpu import launch

    calls: list[str] = []

    def spy(name: str) -> Callable[..., None]:
        real = getattr(launch, name)

        def call(*arguments: object) -> None:
            calls.append(name)
            real(*arguments)

        return call

    for name in ("forward", "backward"):
        monkeypatch.setattr(launch, name, spy(name))
    return calls


@pytest.fixture
def run_python() -> Callable[..., str]:
    """Run a program in a fresh interpreter, with more environment variables, and return what it prints."""

    def run(program: str, **environment: str) -> str:
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
