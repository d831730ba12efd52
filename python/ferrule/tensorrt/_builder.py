"""Turns a network and a config into Ferrule's options, and builds."""

import tempfile
from pathlib import Path

import numpy as np

from .._engine import build
from .._model import Model, Options
from ..errors import InvalidArgumentError, UnsupportedError
from ._basics import IHostMemory, ILogger, Sealed, log_to, logged
from ._config import IBuilderConfig, IInt8Calibrator, IOptimizationProfile, IProgressMonitor
from ._cuda import download
from ._enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    Severity,
)
from ._network import INetworkDefinition
from ._runtime import ICudaEngine

PRECISIONS = {
    BuilderFlag.INT8: "int8",
    BuilderFlag.FP8: "fp8",
    BuilderFlag.FP16: "fp16",
    BuilderFlag.BF16: "bf16",
    BuilderFlag.TF32: "tf32",
}
REFUSED = (BuilderFlag.SAFETY_SCOPE, BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
IGNORED = (BuilderFlag.SPARSE_WEIGHTS, BuilderFlag.STRIP_PLAN, BuilderFlag.WEIGHT_STREAMING)
REFITTING = (BuilderFlag.REFIT, BuilderFlag.REFIT_IDENTICAL, BuilderFlag.REFIT_INDIVIDUAL)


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


def screen(config: IBuilderConfig, logger: ILogger) -> None:
    for flag in filter(config.get_flag, REFUSED):
        raise UnsupportedError(f"{flag} is not supported")
    if config.engine_capability != EngineCapability.STANDARD:
        raise UnsupportedError(f"{config.engine_capability} is not supported")
    if config.default_device_type == DeviceType.DLA:
        if not config.get_flag(BuilderFlag.GPU_FALLBACK):
            raise UnsupportedError("the DLA is not supported; BuilderFlag.GPU_FALLBACK runs everything on the GPU")
        logger.log(Severity.WARNING, "the DLA is not supported, so everything runs on the GPU")
    for flag in filter(config.get_flag, IGNORED):
        logger.log(Severity.WARNING, f"{flag} has no effect")


def keeps_model(config: IBuilderConfig) -> bool:
    travels = config.hardware_compatibility_level == HardwareCompatibilityLevel.AMPERE_PLUS
    return travels or any(map(config.get_flag, REFITTING))


def set_profiles(options: Options, config: IBuilderConfig) -> None:
    for number, profile in enumerate(config.profiles):
        for name, (least, tuned, most) in profile.shapes.items():
            options.set_shape_range(name, least, tuned, most, number)
        for name, (low, _, high) in profile.values.items():
            options.set("input_range", {name: (min(low), max(high))})


def set_pins(options: Options, network: INetworkDefinition, config: IBuilderConfig) -> None:
    single = "tf32" if config.get_flag(BuilderFlag.TF32) else "fp32"
    names = {DataType.FLOAT: single, DataType.HALF: "fp16", DataType.BF16: "bf16"}
    for layer, dtype in network.constrained_layers().items():
        if dtype in names:
            options.set("pin", f"{layer}={names[dtype]}?")  # many layers compute nothing here


def add_batches(options: Options, model: Model, config: IBuilderConfig, calibrator: IInt8Calibrator) -> None:
    profile = config.get_calibration_profile() or next(iter(config.profiles), IOptimizationProfile())
    shapes = {x.name: profile.shapes[x.name][1] if x.name in profile.shapes else x.shape for x in model.inputs}
    for name, shape in shapes.items():
        if shape is None or -1 in shape:
            raise InvalidArgumentError(f"calibration needs a profile that gives the shape of input '{name}'")
    while addresses := calibrator.get_batch(list(shapes)):
        if len(addresses) != len(shapes):
            raise InvalidArgumentError(f"the calibrator gave {len(addresses)} addresses for {len(shapes)} inputs")
        pairs = zip(model.inputs, addresses, strict=True)
        options.add_sample({x.name: download(np.empty(shapes[x.name] or (), x.dtype), int(at)) for x, at in pairs})


def set_calibration(options: Options, model: Model, config: IBuilderConfig, cache: Path) -> IInt8Calibrator | None:
    """Returns the calibrator, if it is owed the cache that the build will write."""
    calibrator = config.int8_calibrator
    if calibrator is None or not config.get_flag(BuilderFlag.INT8):
        return None
    options.set("calibration_cache", cache)
    if known := calibrator.read_calibration_cache():
        cache.write_bytes(known)
        return None
    minmax = calibrator.get_algorithm() == CalibrationAlgoType.MINMAX_CALIBRATION
    options.set("calibration", "min-max" if minmax else "entropy")
    add_batches(options, model, config, calibrator)
    return calibrator


class Builder(Sealed):
    _settable = ("logger",)
    platform_has_tf32 = platform_has_fast_fp16 = platform_has_fast_int8 = True
    num_DLA_cores = 0

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def build_engine_with_config(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        engine: ICudaEngine | None = logged(self.logger, None, self._build, network, config)
        return engine

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        engine = self.build_engine_with_config(network, config)
        return None if engine is None else engine.serialize()

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        screen(config, self.logger)
        model, phases = network.to_model(), Phases(config.progress_monitor) if config.progress_monitor else None
        options = Options(
            log=log_to(self.logger),
            progress=phases,
            device="cuda",
            precision=next((name for flag, name in PRECISIONS.items() if config.get_flag(flag)), "fp32"),
            level=min(config.builder_optimization_level, 5),
            portable=keeps_model(config),
            cache="off" if config.get_flag(BuilderFlag.DISABLE_COMPILATION_CACHE) else None,
        )
        set_profiles(options, config)
        set_pins(options, network, config)
        timings = None if config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE) else config.get_timing_cache()
        with tempfile.TemporaryDirectory() as folder:
            timings_file, scales_file = Path(folder, "timings"), Path(folder, "scales")
            if timings is not None:
                options.set("timing_cache", timings_file)
                if timings.data:
                    timings_file.write_bytes(timings.data)
            calibrator = set_calibration(options, model, config, scales_file)
            try:
                engine = build(model, options)
            finally:
                if phases:
                    phases.finish()
            if timings is not None and timings_file.exists():
                timings.data = timings_file.read_bytes()
            if calibrator is not None and scales_file.exists():
                calibrator.write_calibration_cache(scales_file.read_bytes())
        return ICudaEngine(engine, self.logger)
