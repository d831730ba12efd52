"""The `ferrule` command of the wheel, which hands over to the program beside the library."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parent
    places = [package / "bin" / "ferrule", package.parents[1] / "build" / "ferrule"]
    program = next((place for place in places if place.is_file()), None)
    if not program:
        sys.exit(f"ferrule: {places[0]} is missing: install the package again, or run make")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(program, ["trtexec" if Path(sys.argv[0]).name == "trtexec" else "ferrule", *sys.argv[1:]])


def tools() -> int:
    """The `ferrule-tools` command, whose packages are optional."""
    try:
        from .tools.__main__ import main as run_tools
    except ModuleNotFoundError as error:
        sys.exit(f"ferrule-tools: {error}: pip install onnx onnxruntime")
    return run_tools()


if __name__ == "__main__":
    main()
