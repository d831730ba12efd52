"""The classes that scripts derive their own from."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from .._model import Buffer
from ._basics import Dims, Scoped
from ._enums import CalibrationAlgoType, ErrorCodeTRT, SeekPosition, Severity

# ---- Reports ----


class ILogger(Scoped):
    Severity = Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def log(self, severity: Any, msg: str) -> None:
        raise NotImplementedError


class Logger(ILogger):
    def __init__(self, min_severity: Severity = Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Severity, msg: str) -> None:
        if severity <= self.min_severity:
            letter = "FEWIV"[severity]
            print(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [Ferrule] [{letter}] {msg}", file=sys.stderr)


class IErrorRecorder:
    MAX_DESC_LENGTH = 127

    def report_error(self, val: ErrorCodeTRT, desc: str) -> bool:
        raise NotImplementedError


class IProfiler:
    """Each kernel is a layer. It is timed alone, so a profiled inference takes much longer than the sum."""

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name}: {ms:g}ms")


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        """False cancels the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


# ---- Calibration ----


class IInt8Calibrator:
    def get_algorithm(self) -> CalibrationAlgoType:
        raise NotImplementedError

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: list[str]) -> Sequence[Any] | None:
        """The device address of each named input, or None after the last batch."""
        raise NotImplementedError

    def read_calibration_cache(self) -> Buffer | None:
        return None

    def write_calibration_cache(self, cache: Buffer) -> None:
        pass


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.LEGACY_CALIBRATION


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.MINMAX_CALIBRATION


# ---- Memory and streams of bytes ----


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int | None:
        raise NotImplementedError

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int | None:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IGpuAllocator:
    """Define allocate, and either deallocate or TensorRT 8's free."""

    def allocate(self, size: int, alignment: int, flags: int) -> int | None:
        raise NotImplementedError

    def free(self, memory: int) -> None:
        pass

    def deallocate(self, memory: int) -> bool:
        self.free(memory)
        return True

    def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> int | None:
        return self.allocate(size, alignment, flags)

    def deallocate_async(self, memory: int, stream: int) -> bool:
        return self.deallocate(memory)


class IGpuAsyncAllocator(IGpuAllocator):
    """Define allocate_async and deallocate_async."""


class IStreamReader:
    def read(self, size: int) -> Buffer:
        raise NotImplementedError


class IStreamReaderV2:
    def read(self, num_bytes: int, stream: int) -> Buffer:
        raise NotImplementedError

    def seek(self, offset: int, where: SeekPosition) -> bool:
        raise NotImplementedError


class IStreamWriter:
    def write(self, data: bytes) -> int:
        raise NotImplementedError


# ---- Those that are refused when they are used. They are here so that scripts that define one can be imported. ----


class IAlgorithmSelector: ...


class IAlgorithm: ...


class IAlgorithmContext: ...


class IDebugListener: ...
