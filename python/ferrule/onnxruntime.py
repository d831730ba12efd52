"""Where to find Ferrule's execution provider for ONNX Runtime. See docs/onnxruntime.md."""

from pathlib import Path

from ._native import find_library


def library_path() -> str:
    """For `onnxruntime.register_execution_provider_library`. The provider lies beside Ferrule's own library."""
    path = Path(find_library()).with_name("libferrule_onnxruntime.so")
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing, as Ferrule was built without ONNX Runtime's headers: "
            "install a wheel from `make wheel`, or run `make onnxruntime`"
        )
    return str(path.resolve())
