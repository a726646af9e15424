"""The entry point of `lightning-kan`, which answers `--version` and `--help` without importing torch.

It lies outside the package, since importing any part of that registers the strategies, and so imports Lightning.
"""

import gc
import runpy
import sys
from importlib.metadata import version
from pathlib import Path


def main() -> None:
    usage = runpy.run_path(str(Path(__file__).parent / "lightning_kan/cli/usage.py"))
    if (answer := usage["short_answer"](sys.argv[1:], version("lightning-kan"))) is not None:
        print(answer)
    else:
        from lightning_kan import cli

        gc.freeze()  # Searching the imports for garbage would take a second, at the exit alone.
        cli.main()
