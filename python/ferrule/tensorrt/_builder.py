"""Turns a config into Ferrule's options, and builds a network with them."""

import tempfile
from pathlib import Path
from typing import Any, ClassVar

from .._engine import make_engine
from .._lifetime import call
from .._model import Options, load_plugin
from .._native import library
from ..errors import FileError, InvalidArgumentError, UnsupportedError
from ._basics import Dims, IHostMemory, Reporting, log_to, nptype, volume
from ._config import IBuilderConfig, IOptimizationProfile
from ._enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    RuntimePlatform,
)
from ._interfaces import IInt8Calibrator, ILogger, IProgressMonitor, IStreamWriter
from ._layers import ITensor
from ._memory import address_of, download
from ._network import INetworkDefinition
from ._plugins import get_plugin_registry
from ._runtime import ICudaEngine

PRECISIONS = {
    BuilderFlag.INT8: "int8",
    BuilderFlag.FP8: "fp8",
    BuilderFlag.FP16: "fp16",
    BuilderFlag.BF16: "bf16",
    BuilderFlag.TF32: "tf32",
}
REFUSED = (BuilderFlag.SAFETY_SCOPE, BuilderFlag.ERROR_ON_TIMING_CACHE_MISS, BuilderFlag.DISTRIBUTIVE_INDEPENDENCE)
IGNORED = (BuilderFlag.SPARSE_WEIGHTS, BuilderFlag.STRIP_PLAN, BuilderFlag.WEIGHT_STREAMING)
REFITTING = (BuilderFlag.REFIT, BuilderFlag.REFIT_IDENTICAL, BuilderFlag.REFIT_INDIVIDUAL, BuilderFlag.STRIP_PLAN)
METHODS = {CalibrationAlgoType.MINMAX_CALIBRATION: "min-max", CalibrationAlgoType.LEGACY_CALIBRATION: "percentile"}


class Phases:
    """Tells a monitor where each of the build's phases starts and ends."""

    def __init__(self, monitor: IProgressMonitor) -> None:
        self.monitor, self.current = monitor, ""

    def __call__(self, phase: str, done: int, total: int) -> bool:
        if phase != self.current:
            self.finish()
            self.current = phase
            self.monitor.phase_start(phase, None, total)
        return done > 0 and self.monitor.step_complete(phase, done - 1) is False

    def finish(self) -> None:
        if self.current:
            self.monitor.phase_finish(self.current)


class Build:
    def __init__(self, builder: "Builder", network: INetworkDefinition, config: IBuilderConfig) -> None:
        self.builder, self.network, self.config = builder, network, config
        self.inputs: list[Any] = [network.get_input(index) for index in range(network.num_inputs)]
        self.screen()
        for path in config.plugins_to_serialize:
            load_plugin(path)
        network._set("max_batch", builder._max_batch)
        network._set("allows_tf32", config.get_flag(BuilderFlag.TF32))
        self.phases = Phases(config.progress_monitor) if config.progress_monitor else None
        travels = config.hardware_compatibility_level == HardwareCompatibilityLevel.AMPERE_PLUS
        self.options = Options(
            log=log_to(builder.logger),
            progress=self.phases,
            device="cuda",
            precision=next((name for flag, name in PRECISIONS.items() if config.get_flag(flag)), "fp32"),
            level=max(0, min(config.builder_optimization_level, 5)),
            portable=travels or any(map(config.get_flag, REFITTING)),
            cache="off" if config.get_flag(BuilderFlag.DISABLE_COMPILATION_CACHE) else None,
        )
        self.set_profiles()
        if network._first_failure:
            raise InvalidArgumentError(f"an earlier call on the network failed: {network._first_failure}")

    def screen(self) -> None:
        config, warn = self.config, self.builder._warn
        refused: list[object] = [flag for flag in REFUSED if config.get_flag(flag)]
        refused += {config.engine_capability, config.runtime_platform} - {
            EngineCapability.STANDARD,
            RuntimePlatform.SAME_AS_BUILD,
        }
        refused += [
            name for name in ("algorithm_selector", "remote_auto_tuning_config", "build_route") if getattr(config, name)
        ]
        for setting in refused:
            raise UnsupportedError(f"{setting} is not supported")
        if DeviceType.DLA in (config.default_device_type, *config._device_types.values()):
            if not config.get_flag(BuilderFlag.GPU_FALLBACK):
                raise UnsupportedError("the DLA is not supported; BuilderFlag.GPU_FALLBACK runs everything on the GPU")
            warn("the DLA is not supported, so everything runs on the GPU")
        for flag in filter(config.get_flag, IGNORED):
            warn(f"{flag} has no effect")
        if config.plugins_to_serialize:
            warn("plugin libraries are not stored in the engine: load them before it")

    def set_profiles(self) -> None:
        profiles = self.config._profiles
        for number, profile in enumerate(profiles):
            for name in profile._values.keys() - {tensor.name for tensor in self.inputs}:
                raise InvalidArgumentError(f"a profile gives values for '{name}', which is not an input")
            for name, (least, tuned, most) in profile._shapes.items():
                if name not in profile._values:
                    self.options.set_shape_range(name, least, tuned, most, number)
        for tensor in self.inputs:
            given = [profile.get_shape_input(tensor.name) for profile in profiles]
            if any(given) and not all(given):
                raise InvalidArgumentError(
                    f"profile {given.index([])} gives no values for shape tensor '{tensor.name}'"
                )
            tensor._set(
                "shape_values", Dims(n for points in given for point in points for n in point) if any(given) else None
            )

    def batch_shape(self, tensor: ITensor, calibrator: IInt8Calibrator) -> list[int]:
        profile = self.config.get_calibration_profile() or next(iter(self.config._profiles), IOptimizationProfile())
        shape = profile.get_shape(tensor.name)[1] if profile.get_shape(tensor.name) else tensor.shape
        if -1 in shape:
            raise InvalidArgumentError(f"calibration needs a profile that gives the shape of input '{tensor.name}'")
        return [calibrator.get_batch_size(), *shape] if self.network.has_implicit_batch_dimension else shape

    def add_batches(self, calibrator: IInt8Calibrator) -> None:
        shapes = {tensor.name: self.batch_shape(tensor, calibrator) for tensor in self.inputs}
        if not (addresses := calibrator.get_batch(list(shapes))):
            raise InvalidArgumentError("the calibrator gave neither a cache nor a batch")
        while addresses:
            if len(addresses) != len(shapes):
                raise InvalidArgumentError(f"the calibrator gave {len(addresses)} addresses for {len(shapes)} inputs")
            sample = {}
            for x, address in zip(self.inputs, addresses, strict=True):
                data = download(address_of(address), volume(shapes[x.name]) * x.dtype.itemsize)
                sample[x.name] = data.view(nptype(x.dtype)).reshape(shapes[x.name])
            self.options.add_sample(sample)
            addresses = calibrator.get_batch(list(shapes))

    def calibrate(self, cache: Path) -> IInt8Calibrator | None:
        """Returns the calibrator, if it is owed the cache that the build will write."""
        calibrator: IInt8Calibrator | None = self.config.int8_calibrator
        if calibrator is None or not self.config.get_flag(BuilderFlag.INT8):
            return None
        self.options.set("calibration_cache", cache)
        if known := calibrator.read_calibration_cache():
            cache.write_bytes(known.encode() if isinstance(known, str) else known)
            return None
        if calibrator.get_algorithm() == CalibrationAlgoType.LEGACY_CALIBRATION:
            self.builder._warn("a legacy calibrator's quantile and cutoff are not used: it calibrates by percentile")
        self.options.set("calibration", METHODS.get(calibrator.get_algorithm(), "entropy"))
        self.add_batches(calibrator)
        return calibrator

    def check(self) -> None:
        with self.network._native.held() as handle:
            self.options.callbacks.check(call(library.ferrule_network_check, handle, self.options.handle))

    def run(self) -> ICudaEngine:
        """The C API keeps timings and calibration scales in files, where a script has them in memory."""
        timings = None if self.config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE) else self.config.get_timing_cache()
        with tempfile.TemporaryDirectory() as folder:
            timings_file, scales_file = Path(folder, "timings"), Path(folder, "scales")
            if timings is not None:
                self.options.set("timing_cache", timings_file)
                if timings.data:
                    timings_file.write_bytes(timings.data)
            calibrator = self.calibrate(scales_file)
            try:
                with self.network._native.held() as handle:
                    engine = make_engine(self.options, library.ferrule_network_build, handle)
            finally:
                if self.phases:
                    self.phases.finish()
            if timings is not None and timings_file.exists():
                timings.data = timings_file.read_bytes()
            if calibrator is not None and scales_file.exists():
                calibrator.write_calibration_cache(memoryview(scales_file.read_bytes()))
        return ICudaEngine(engine, self.builder, self.builder.gpu_allocator)


class Builder(Reporting):
    _settings: ClassVar = {"gpu_allocator": None, "max_threads": 1}
    _max_batch = 0  # until it is set
    platform_has_tf32 = platform_has_fast_fp16 = platform_has_fast_int8 = True
    num_DLA_cores = max_DLA_batch_size = 0
    max_batch_size = property(lambda self: self._max_batch or 1, lambda self, size: self._fix(_max_batch=int(size)))
    get_plugin_registry = staticmethod(get_plugin_registry)

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger

    def reset(self) -> None:
        self._max_batch = 0

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        """Without EXPLICIT_BATCH, the batch is implicit if the script shows that: see docs/networks.md."""
        return INetworkDefinition(self, int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        return self._succeeds(lambda: Build(self, network, config).check())

    def build_engine_with_config(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        engine: ICudaEngine | None = self._guarded(None, lambda: Build(self, network, config).run())
        return engine

    build_engine = build_engine_with_config

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        engine = self.build_engine_with_config(network, config)
        return None if engine is None else engine.serialize()

    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        plan = self.build_serialized_network(network, config)
        if plan is not None and writer.write(plan) != len(plan):
            self._report(FileError("the stream did not take the whole engine"))
            return False
        return plan is not None
