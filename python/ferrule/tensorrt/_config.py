"""What a script can ask of a build."""

from collections.abc import Sequence
from typing import Any

from .._model import Buffer
from ._basics import Dims, IHostMemory, Scoped, Sealed
from ._enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
)


def ordered(what: str, least: Sequence[int], tuned: Sequence[int], most: Sequence[int], floor: int) -> list[list[int]]:
    """TensorRT, too, raises a RuntimeError for an invalid profile."""
    points = [[int(number) for number in point] for point in (least, tuned, most)]
    if len(set(map(len, points))) > 1 or not all(floor <= a <= b <= c for a, b, c in zip(*points, strict=True)):
        raise RuntimeError(f"{what} must have one length and grow from min to opt to max, but are {points}")
    return points


class IOptimizationProfile(Sealed):
    _settable = ("extra_memory_target",)
    extra_memory_target = 1.0

    def __init__(self) -> None:
        self.shapes: dict[str, list[Dims]] = {}
        self.values: dict[str, list[list[int]]] = {}

    def set_shape(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        self.shapes[input] = [Dims(point) for point in ordered(f"the shapes of '{input}'", min, opt, max, 0)]

    def get_shape(self, input: str) -> list[Dims]:
        return self.shapes.get(input, [])

    def set_shape_input(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        self.values[input] = ordered(f"the values of '{input}'", min, opt, max, -(2**63))

    def get_shape_input(self, input: str) -> list[list[int]]:
        return self.values.get(input, [])


class ITimingCache(Scoped):
    """Ferrule's timings, a line each. Anything else, such as a cache that TensorRT wrote, counts as empty."""

    def __init__(self, data: Buffer = b"") -> None:
        self.data = b"" if b"\0" in bytes(data) else bytes(data)

    def serialize(self) -> IHostMemory:
        return IHostMemory(self.data)

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool) -> bool:
        lines = dict.fromkeys([*self.data.splitlines(), *input_cache.data.splitlines()])
        self.data = b"".join(line + b"\n" for line in lines)
        return True

    def reset(self) -> bool:
        self.data = b""
        return True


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


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        """False cancels the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


class IBuilderConfig(Scoped):
    """With slots, a setting that this does not know is an AttributeError, and is not silently dropped."""

    __slots__ = (
        *("DLA_core", "avg_timing_iterations", "builder_optimization_level", "default_device_type"),
        *("engine_capability", "flags", "hardware_compatibility_level", "int8_calibrator", "max_aux_streams"),
        *("profile_stream", "profiles", "profiling_verbosity", "progress_monitor", "quantization_flags"),
        *("_calibration_profile", "_pools", "_previews", "_tactic_sources", "_timing_cache"),
    )

    def __init__(self) -> None:
        self.int8_calibrator: IInt8Calibrator | None = None
        self.progress_monitor: IProgressMonitor | None = None
        self.reset()

    def reset(self) -> None:
        self.flags, self.quantization_flags, self.builder_optimization_level = 1 << int(BuilderFlag.TF32), 0, 3
        self.default_device_type, self.DLA_core = DeviceType.GPU, -1
        self.engine_capability = EngineCapability.STANDARD
        self.hardware_compatibility_level = HardwareCompatibilityLevel.NONE
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self.avg_timing_iterations, self.max_aux_streams, self.profile_stream = 1, -1, 0
        self.int8_calibrator = self.progress_monitor = None
        self.profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._timing_cache: ITimingCache | None = None
        self._pools: dict[MemoryPoolType, int] = {}
        self._previews: dict[PreviewFeature, bool] = {}
        self._tactic_sources = 0

    def set_flag(self, flag: BuilderFlag) -> None:
        self.flags |= 1 << int(flag)

    def clear_flag(self, flag: BuilderFlag) -> None:
        self.flags &= ~(1 << int(flag))

    def get_flag(self, flag: BuilderFlag) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self.profiles.append(profile)
        return len(self.profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self.profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def create_timing_cache(self, serialized_timing_cache: Buffer) -> ITimingCache:
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    # The rest are remembered, and change nothing: none of them bears on a result.

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._pools[pool] = pool_size

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return self._pools.get(pool, 0)

    def set_preview_feature(self, feature: PreviewFeature, enable: bool) -> None:
        self._previews[feature] = enable

    def get_preview_feature(self, feature: PreviewFeature) -> bool:
        return self._previews.get(feature, False)

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags |= 1 << int(flag)

    def clear_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags &= ~(1 << int(flag))

    def get_quantization_flag(self, flag: QuantizationFlag) -> bool:
        return bool(self.quantization_flags >> int(flag) & 1)
