"""One exception for each status of the C API."""


class Error(Exception):
    """The base of all Ferrule's errors."""


class InvalidArgumentError(Error, ValueError):
    """A wrong name, type, shape, option or call order."""


class InvalidModelError(Error, ValueError):
    """Not a valid ONNX model."""


class UnsupportedError(Error):
    """Valid, but outside what Ferrule does."""


class InvalidEngineError(Error, ValueError):
    """A damaged engine, or one for another GPU."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class OutOfMemoryError(Error, MemoryError):
    """On the host or on the device."""


class DeviceError(Error):
    """No driver, no GPU, no NVRTC, or a failed CUDA call."""


class CheckFailedError(Error):
    """The engine disagrees with its model."""


class CancelledError(Error):
    """The progress callback asked to stop."""


class LimitExceededError(Error):
    """The model is past one of the stated limits."""


class ValueFaultError(Error):
    """A run met an FP16 overflow, an index out of range or the like, and its results are void."""


class InternalError(Error):
    """A bug in Ferrule."""


BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: InvalidModelError,
    3: UnsupportedError,
    4: InvalidEngineError,
    5: FileError,
    6: OutOfMemoryError,
    7: DeviceError,
    8: CheckFailedError,
    9: CancelledError,
    10: LimitExceededError,
    11: InternalError,
    12: ValueFaultError,
}
