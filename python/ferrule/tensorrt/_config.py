"""What a script can ask of a build."""

from collections.abc import Sequence
from typing import Any, ClassVar

from .._model import Buffer
from ._basics import Dims, Flagged, IHostMemory, Scoped, Sealed
from ._enums import (
    BuilderFlag,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    RuntimePlatform,
    TilingOptimizationLevel,
)
from ._layers import ILayer


def ordered(what: str, least: Sequence[int], tuned: Sequence[int], most: Sequence[int], floor: int) -> list[list[int]]:
    """TensorRT, too, raises a RuntimeError for an invalid profile."""
    points = [[int(number) for number in point] for point in (least, tuned, most)]
    if len(set(map(len, points))) > 1 or not all(floor <= a <= b <= c for a, b, c in zip(*points, strict=True)):
        raise RuntimeError(f"{what} must have one length and grow from min to opt to max, but are {points}")
    return points


class IOptimizationProfile(Sealed):
    _settings: ClassVar = {"extra_memory_target": 1.0}

    def __init__(self) -> None:
        self._shapes: dict[str, list[Dims]] = {}
        self._values: dict[str, list[list[int]]] = {}

    def set_shape(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        self._shapes[input] = [Dims(point) for point in ordered(f"the shapes of '{input}'", min, opt, max, 0)]

    def get_shape(self, input: str) -> list[Dims]:
        return self._shapes.get(input, [])

    def set_shape_input(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        """This makes the input a shape tensor, which is then in host memory."""
        self._values[input] = ordered(f"the values of '{input}'", min, opt, max, -(2**63))

    def get_shape_input(self, input: str) -> list[list[int]]:
        return self._values.get(input, [])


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

    def queryKeys(self, *_: Any) -> Any:
        raise NotImplementedError("editing a timing cache is not supported")

    query = update = queryKeys


class IBuilderConfig(Flagged):
    _settings: ClassVar = {
        **{"flags": 1 << int(BuilderFlag.TF32), "builder_optimization_level": 3, "plugins_to_serialize": ()},
        **{"int8_calibrator": None, "progress_monitor": None},
        "hardware_compatibility_level": HardwareCompatibilityLevel.NONE,
        # A build is refused unless these have their first values, or GPU_FALLBACK stands in for the DLA.
        **{"default_device_type": DeviceType.GPU, "engine_capability": EngineCapability.STANDARD},
        **{"runtime_platform": RuntimePlatform.SAME_AS_BUILD, "algorithm_selector": None},
        **{"remote_auto_tuning_config": "", "build_route": ""},
        # These cannot change a result, and have no effect.
        **{"DLA_core": -1, "avg_timing_iterations": 1, "min_timing_iterations": 1, "max_aux_streams": -1},
        **{"max_num_tactics": -1, "l2_limit_for_tiling": -1, "tiling_optimization_level": TilingOptimizationLevel.NONE},
        **{"profile_stream": 0, "profiling_verbosity": ProfilingVerbosity.LAYER_NAMES_ONLY, "quantization_flags": 0},
    }
    quantization_flags: int

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        vars(self).clear()
        self._device_types: dict[ILayer, DeviceType] = {}
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._timing_cache: ITimingCache | None = None
        self._pools: dict[MemoryPoolType, int] = {}
        self._previews: dict[PreviewFeature, bool] = {}
        self._tactic_sources = 0

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        if not isinstance(profile, IOptimizationProfile):
            raise TypeError(f"an IOptimizationProfile is needed, not {type(profile).__name__}")
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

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

    def set_device_type(self, layer: ILayer, device_type: DeviceType) -> None:
        self._device_types[layer] = device_type

    def get_device_type(self, layer: ILayer) -> Any:
        return self._device_types.get(layer, self.default_device_type)

    def is_device_type_set(self, layer: ILayer) -> bool:
        return layer in self._device_types

    def reset_device_type(self, layer: ILayer) -> None:
        self._device_types.pop(layer, None)

    def can_run_on_DLA(self, layer: ILayer) -> bool:
        return False

    # The rest are remembered, and change nothing: none of them bears on a result.

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._pools[pool] = pool_size

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return self._pools.get(pool, 0)

    max_workspace_size = property(
        lambda self: self.get_memory_pool_limit(MemoryPoolType.WORKSPACE),
        lambda self, size: self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size),
    )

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
