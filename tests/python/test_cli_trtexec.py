"""trtexec's spelling, and the lines and files that its users' scripts read."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from cli_models import identity, weighted_sum
from harness import Ferrule, make_model
from onnx import helper

STAMP = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] "
NUMBER = r"\d+\.\d+"
BRIEF = ["--duration=0", "--warmUp=0"]


def trtexec(ferrule: Ferrule, *flags: str, status: int = 0) -> Any:
    done = ferrule(*flags, *ferrule.build_flags, status=status)
    last = done.stdout.splitlines()[-1]
    assert last.startswith("&&&& FAILED" if status else "&&&& PASSED")
    assert last.endswith(f"# ferrule {' '.join([*flags, *ferrule.build_flags])}")
    return done


@pytest.fixture
def onnx_flag(ferrule: Ferrule) -> str:
    return f"--onnx={ferrule.save(weighted_sum())}"


def test_build_save_load_and_time(ferrule: Ferrule, onnx_flag: str) -> None:
    shapes = ["--minShapes=a:1x3,b:0:1x3", "--optShapes='a':4x3,'b:0':4x3", "--maxShapes=*:9x3"]
    text = trtexec(ferrule, "--verbose", onnx_flag, "--fp16", *shapes, "--saveEngine=r.engine", "--best", *BRIEF).stdout
    statistics = ", ".join(
        f"{name} = {NUMBER} ms"
        for name in ["min", "max", "mean", "median", *(rf"percentile\({p}%\)" for p in (90, 95, 99))]
    )
    lines = [rf"Engine built in {NUMBER} sec\.", "=== Performance summary ===", f"Throughput: {NUMBER} qps"]
    lines += [
        f"{title}: {statistics}"
        for title in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency")
    ]
    lines += [f"Total Host Walltime: {NUMBER} s", f"Total GPU Compute Time: {NUMBER} s"]
    assert [line for line in lines if not re.search(f"^{STAMP}{line}$", text, re.MULTILINE)] == []
    assert "Input a: float32 4x3" in text

    text = trtexec(
        ferrule, "--loadEngine=r.engine", "--shapes=*:7x3", "--percentile=50", "--infStreams=2", *BRIEF
    ).stdout
    assert "Input a: float32 7x3" in text and "percentile(50%)" in text and "Timed 20 runs" in text
    assert "10x3" in trtexec(ferrule, "--loadEngine=r.engine", "--shapes=*:10x3", status=1).stderr.replace(", ", "x")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"min": 2}, [2, 2, 2]),
        ({"max": 8}, [8, 8, 8]),
        ({"min": 2, "max": 8}, [2, 8, 8]),
        ({"opt": 4, "max": 8}, [4, 4, 8]),
        ({"min": 2, "opt": 4}, [2, 4, 4]),
    ],
)
def test_missing_shapes(
    ferrule: Ferrule, tmp_path: Path, onnx_flag: str, given: dict[str, int], expected: list[int]
) -> None:
    flags = [f"--{role}Shapes=*:{rows}x3" for role, rows in given.items()]
    assert "Throughput" not in trtexec(ferrule, onnx_flag, *flags, "--saveEngine=e.engine", "--skipInference").stdout
    first = ferrule.report("inspect", tmp_path / "e.engine")["profiles"][0][0]
    assert [first[role][0] for role in ("min", "opt", "max")] == expected


@pytest.mark.parametrize(
    ("flags", "precision"), [("", "tf32"), ("--noTF32", "fp32"), ("--fp16 --noTF32", "fp16"), ("--bf16", "bf16")]
)
def test_precision_flags(gpu: Ferrule, tmp_path: Path, onnx_flag: str, flags: str, precision: str) -> None:
    trtexec(gpu, onnx_flag, *flags.split(), "--shapes=*:2x3", "--saveEngine=e.engine", "--buildOnly", "--guard=off")
    assert gpu.report("inspect", tmp_path / "e.engine")["precision"] == precision


def test_raw_data_and_exports(ferrule: Ferrule, tmp_path: Path, onnx_flag: str) -> None:
    values = np.arange(6, dtype=np.float32)
    values.tofile(tmp_path / "in")
    (3 * values).tofile(tmp_path / "out")
    flags = [onnx_flag, "--shapes=*:2x3", "--loadInputs=a:in,'b:0':in", "--iterations=3", *BRIEF]
    names = ["Output", "Times", "Profile", "LayerInfo"]
    exports = [f"--export{name}={name}.json" for name in names]
    text = trtexec(
        ferrule, *flags, "--loadRefOutputs=y:out", "--dumpOutput", "--dumpProfile", "--dumpLayerInfo", *exports
    ).stdout
    assert "] 0 3 6 9 12 15\n" in text
    outputs, times, profile, layers = (json.loads((tmp_path / f"{name}.json").read_text()) for name in names)
    assert outputs == [{"name": "y", "dimensions": "2x3", "values": [0, 3, 6, 9, 12, 15]}]
    assert len(times) == 3 and len(times[0]) == 12
    assert times[1]["computeMs"] == pytest.approx(times[1]["endComputeMs"] - times[1]["startComputeMs"], abs=1e-6)
    assert profile[0]["count"] > 0 and sum(layer["percentage"] for layer in profile[1:]) == pytest.approx(100)
    assert layers["Bindings"] == ["a", "b:0", "y"]
    assert any("[ONNX Layer: add]" in layer["Metadata"] for layer in layers["Layers"])
    assert layers["Layers"][-1]["Outputs"][0]["Dimensions"] == [2, 3]

    assert "differs in 5 of 6" in trtexec(ferrule, *flags, "--loadRefOutputs=y:in", status=1).stderr
    assert "has 24 bytes" in trtexec(ferrule, onnx_flag, "--shapes=*:3x3", "--loadInputs=a:in", status=1).stderr


def test_flags_that_are_misspelt_or_idle(ferrule: Ferrule, onnx_flag: str) -> None:
    assert "did you mean --saveEngine?" in trtexec(ferrule, onnx_flag, "--save_engine=e", status=2).stderr
    assert "--onnx=MODEL" in trtexec(ferrule, "--fp16", status=2).stderr
    assert (
        "--memPoolSize has no effect"
        in trtexec(ferrule, onnx_flag, "--memPoolSize=workspace:1G", "--skipInference").stderr
    )
    assert "built in" in trtexec(ferrule, onnx_flag, "--plugins=/lib/libnvinfer_plugin.so.10", "--buildOnly").stderr


@pytest.mark.parametrize(
    "flag",
    [
        "--memPoolSize=workspace:4096",
        "--memPoolSize=workspace:1.5G,tacticSharedMem:48K",
        "--memPoolSize=workspace:1024MiB",
        "--workspace=1024",
        "--tacticSources=-CUDNN,+CUBLAS",
        "--versionCompatible",
        "--profilingVerbosity=detailed",
        "--separateProfileRun",
        "--useSpinWait",
        "--explicitBatch",
        "--avgTiming=8",
        "--minTiming=1",
        "--maxAuxStreams=2",
        "--sparsity=enable",
        "--preview=+profileSharing0806",
        "--directIO",
        "--threads",
        "--exposeDMA",
        "--allowGPUFallback",
        "--useDLACore=-1",
        "--memPoolSize=workspace:2g",
        "--layerDeviceTypes=*:GPU",
        "--layerPrecisions=*:int32",
        "--allocationStrategy=runtime",
    ],
)
def test_idle_flags_say_so_and_change_nothing(ferrule: Ferrule, tmp_path: Path, onnx_flag: str, flag: str) -> None:
    cpu = ferrule.on("cpu")
    trtexec(cpu, onnx_flag, "--saveEngine=plain", "--buildOnly")
    assert (
        f"{flag.split('=')[0]} has no effect"
        in trtexec(cpu, onnx_flag, flag, "--saveEngine=flagged", "--buildOnly").stderr
    )
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "flagged").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        "--memPoolSize=4096",
        "--memPoolSize=workspace:4Q",
        "--workspace=-1",
        "--profilingVerbosity=loud",
        "--precisionConstraints=always",
        "--hardwareCompatibilityLevel=volta",
        "--builderOptimizationLevel=6",
        "--percentile=101",
        "--layerPrecisions=add",
        "--stronglyTyped --fp16",
        "--duration=soon",
        "--inputIOFormats=half:chw",
        "--outputIOFormats=fp16",
    ],
)
def test_bad_values_name_their_flag(ferrule: Ferrule, onnx_flag: str, flags: str) -> None:
    assert flags.split()[0].split("=")[0] in trtexec(ferrule, onnx_flag, *flags.split(), status=2).stderr


def test_flags_that_cannot_be_ignored(ferrule: Ferrule, onnx_flag: str) -> None:
    flags = "--useDLACore=0 --safe --stripWeights --allowWeightStreaming --setPluginsToSerialize=p.so --sparsity=force"
    for flag in *flags.split(), "--batch=8", "--maxBatch=8", "--layerDeviceTypes=a:DLA", "--uff=m", "--markDebug=y":
        assert re.search(
            f"{flag.split('=')[0]}.* is not supported: ", trtexec(ferrule, onnx_flag, flag, status=1).stderr
        )


IDLE_FLAGS = """
--vc --excludeLeanRuntime --leanDLLPath=l.so --useRuntime=lean --tempdir=. --tempfileControls=in_memory:deny
--ignoreParsedPluginLibs --pluginInstanceNorm --pi --asyncFileReader --nvtxMode=verbose --int4 --explicitPrecision
--minShapesCalib=a:1x3 --optShapesCalib=a:1x3 --maxShapesCalib=a:1x3 --calibProfile=0 --heuristic --maxTactics=4
--tilingOptimizationLevel=2 --l2LimitForTiling=-1 --decomposableAttentions=* --weightStreamingBudget=50%
--useManagedMemory --persistentCacheRatio=0.5 --monitorMemory --noSpinWait --idleTime=1 --sleepTime=1 --timeRefit
--adjustForDLA --reportCapabilityDLA --uint8AsymmetricQuantizationDLA --runtimePlatform=SameAsBuild
"""
REFUSED_FLAGS = """
--runtimePlatform=WindowsAMD64 --buildDLAStandalone --consistency --restricted --safetyPlugins=p.so --serialized=n
--dumpKernelText --remoteAutoTuningConfig=u --cpuOnly --stripAllWeights --weightless --deploy=d --model=m --output=y
--uffInput=x,1,2,3 --uffNHWC --markUnfusedTensorsAsDebugTensors --saveDebugTensors=y:f --saveAllDebugTensors=raw
--errorOnTimingCacheMiss --distributiveIndependence --enablePluginOverride --refPair=0 --tuneBuildRoutes=r
--tuneBuildRouteFile=f --setBuildRoute=r --helpBuildRoute --tuningSearch=fast --tuningTimeOut=1 --tuningCacheFile=f
--tuningResultFile=f --saveAllEngines --dryRun --continue
"""


def test_flags_of_what_ferrule_lacks(ferrule: Ferrule, onnx_flag: str) -> None:
    idle = IDLE_FLAGS.split()
    done = trtexec(ferrule.on("cpu"), onnx_flag, *idle, "--noCompilationCache", "--timeDeserialize")
    assert re.findall(r"(--\w+) has no effect", done.stderr) == [flag.split("=")[0] for flag in idle]
    assert "Throughput" not in done.stdout
    for flag in REFUSED_FLAGS.split():
        assert f"{flag.split('=')[0]} is not supported: " in trtexec(ferrule, onnx_flag, flag, status=1).stderr


def test_formats_that_are_kept_or_refused(ferrule: Ferrule, onnx_flag: str) -> None:
    own = ["--inputIOFormats=fp32:chw,fp32:hwc+chw", "--outputIOFormats=fp32:chw", "--buildOnly"]
    trtexec(ferrule, onnx_flag, *own, "--saveEngine=e")
    trtexec(ferrule, "--loadEngine=e", *own)
    for subject, flag, words in (
        ("--loadEngine=e", "--outputIOFormats=fp16:chw", "'y' is fp32:chw in e, which is already built"),
        (onnx_flag, "--inputIOFormats=fp32:chw,fp32:chw4", "'b:0': the format chw4 needs a tensor of at least 3 axes"),
        (onnx_flag, "--inputIOFormats=int8:chw", "'a' is to be int8, but has no scale"),
        (onnx_flag, "--outputIOFormats=bool:chw", "'y' cannot be made bool:chw"),
        (onnx_flag, "--outputIOFormats=fp16:chw,fp16:chw", "gives 2 formats"),
    ):
        assert words in trtexec(ferrule, subject, flag, status=1).stderr


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("own", "asked"), [(np.float32, np.float16), (np.float16, np.float32)])
def test_changed_formats(gpu: Ferrule, tmp_path: Path, on_gpu: bool, own: Any, asked: Any) -> None:
    """They outlast saving, verifying and refitting. An input that is also an output has a type on each side."""
    ferrule, table = gpu if on_gpu else gpu.on("cpu"), np.arange(6).reshape(2, 3)
    nodes = [helper.make_node("Gather", ["table", "ids"], ["rows"]), helper.make_node("Add", ["rows", "x"], ["y"])]
    feed = {"x": np.array([0.5, -1, 8], own), "ids": np.array([1, 0])}
    model = ferrule.save(make_model(nodes, feed, ["y", "ids"], {"table": table.astype(own)}))
    feed = {"x": feed["x"].astype(asked), "ids": feed["ids"].astype(np.int32)}
    feed["x"].tofile(tmp_path / "x")
    feed["ids"].tofile(tmp_path / "ids")
    (table[::-1] + feed["x"]).astype(asked).tofile(tmp_path / "y")
    name = f"fp{np.finfo(asked).bits}:chw"
    flags = [f"--inputIOFormats={name},int32:chw", f"--outputIOFormats={name},int64:chw", "--loadInputs=x:x,ids:ids"]
    flags += ["--loadRefOutputs=y:y", *BRIEF]
    trtexec(ferrule, f"--onnx={model}", *flags, "--refit", "--saveEngine=e.engine")
    trtexec(ferrule, "--loadEngine=e.engine", *flags)
    ferrule("verify", "e.engine", "--model", model)
    np.savez(tmp_path / "new.npz", table=(2 * table).astype(own))
    ferrule("refit", "e.engine", "-o", "f.engine", "--weights", "new.npz")
    y, ids = ferrule.run(tmp_path / "f.engine", feed)
    assert (y.dtype, y.tolist()) == (asked, (2 * table[::-1] + feed["x"]).tolist())
    assert (ids.dtype, ids.tolist()) == (np.int64, [1, 0])


def test_layouts_and_scaled_formats(ferrule: Ferrule, tmp_path: Path, rng: np.random.Generator) -> None:
    """Shapes are given in the model's order, and files hold the bytes that callers exchange."""
    cpu, steps = ferrule.on("cpu"), rng.integers(-127, 128, (2, 3, 4, 5), np.int8)
    x, gains = steps * np.float32(2 / 127), np.float32([1, -1, 0]).reshape(3, 1, 1)
    nodes = [helper.make_node("Mul", ["x", "gains"], ["y"])]
    model = cpu.save(make_model(nodes, {"x": x}, ["y"], {"gains": gains}, shapes={"x": ["n", 3, 4, 5]}))
    (tmp_path / "cache").write_text(f"TRT-8601-EntropyCalibration2\nx: {np.float32(2 / 127).view(np.uint32):x}\n")
    last = (0, 2, 3, 1)
    for formats, options, given, expected in (
        (["hwc", "chw"], [], x.transpose(last), x * gains),
        (["fp32:chw", "fp16:hwc"], [], x, (x * gains).transpose(last).astype(np.float16)),
        (
            ["int8:hwc", "int8:chw"],
            ["--calib=cache", "--dynamic-range=y=2"],
            steps.transpose(last),
            steps * np.int8(gains),
        ),
    ):
        given.tofile(tmp_path / "x")
        expected.tofile(tmp_path / "y")
        flags = [f"--inputIOFormats={formats[0]}", f"--outputIOFormats={formats[1]}", "--shapes=x:2x3x4x5", *BRIEF]
        flags += ["--loadInputs=x:x", "--loadRefOutputs=y:y"]
        trtexec(
            cpu, f"--onnx={model}", *flags, *options, "--maxShapes=x:3x3x4x5", "--minShapes=x:1x3x4x5", "--saveEngine=e"
        )
        trtexec(cpu, "--loadEngine=e", *flags)
    assert "is int8:hwc in e" in trtexec(cpu, "--loadEngine=e", "--inputIOFormats=chw", status=1).stderr


def test_half_formats_round_an_int8_engine(gpu: Ferrule, tmp_path: Path) -> None:
    x = np.linspace(-1, 1, 256, dtype=np.float32).reshape(16, 16)
    np.save(tmp_path / "x.npy", x)
    flags = [product_flag(gpu), "--int8", "--calib=cache", "--saveEngine=e.engine", "--buildOnly"]
    for data in ["--samples=x.npy"], []:
        trtexec(gpu, *flags, "--inputIOFormats=fp16:chw", "--outputIOFormats=fp16:chw", *data)
        assert gpu.report("inspect", tmp_path / "e.engine")["precision"] == "int8"
        (y,) = gpu.run(tmp_path / "e.engine", {"x": x.astype(np.float16)})
        assert y.dtype == np.float16 and "\nx: " in (tmp_path / "cache").read_text()
        np.testing.assert_allclose(y, x @ (np.eye(16) + 1 / 3), atol=0.1)


def test_profiles_and_scalar_shapes(ferrule: Ferrule, onnx_flag: str) -> None:
    profiles = ["--profile=0", "--optShapes=*:2x3", "--profile=1", "--minShapes=*:4x3", "--maxShapes=*:6x3"]
    assert (
        "Input a: float32 6x3"
        in trtexec(ferrule, onnx_flag, *profiles, "--useProfile=1", "--saveEngine=e", *BRIEF).stdout
    )
    text = trtexec(ferrule, "--loadEngine=e", *BRIEF).stdout
    assert "Input a: float32 2x3" in text and "Engine loaded in" in text
    trtexec(ferrule, "--loadEngine=e", "--useProfile=2", status=1)
    assert (
        "Input x: float32 scalar"
        in trtexec(ferrule, f"--onnx={ferrule.save(identity([]))}", "--shapes=x:scalar", *BRIEF).stdout
    )


def test_how_long_and_how_often(ferrule: Ferrule, onnx_flag: str) -> None:
    flags = [onnx_flag, "--shapes=*:1x3", "--warmUp=1"]
    text = trtexec(ferrule, *flags, "--duration=0", "--iterations=4", "--avgRuns=2", "--streams=3").stdout
    assert (
        "Timed 12 runs" in text and len(re.findall(f"{STAMP}Average on 2 runs - GPU latency: {NUMBER} ms", text)) == 6
    )
    text = trtexec(ferrule, *flags, "--duration=0.05", "--iterations=0").stdout
    assert float(re.findall(f"Total Host Walltime: ({NUMBER}) s", text)[0]) >= 0.05


def test_reference_tolerances(ferrule: Ferrule, tmp_path: Path) -> None:
    np.float32(100).tofile(tmp_path / "in")
    np.float32(100.5).tofile(tmp_path / "out")
    flags = [f"--onnx={ferrule.save(identity([1]))}", "--loadInputs=x:in", "--loadRefOutputs=y:out", *BRIEF]
    for tolerance, status in ("--atol=0.6", 0), ("--atol=0.4", 1), ("--rtol=0.006", 0), ("--rtol=0.004", 1):
        trtexec(ferrule, *flags, tolerance, status=status)


def test_accuracy_losses(ferrule: Ferrule, tmp_path: Path) -> None:
    np.float32([3, 0]).tofile(tmp_path / "in")
    np.float32([3, 4]).tofile(tmp_path / "out")
    cpu = ferrule.on("cpu")
    flags = [f"--onnx={cpu.save(identity([2]))}", "--loadInputs=x:in", "--loadRefOutputs=y:out", *BRIEF]
    for algorithm, loss in ("l0", 0.5), ("l1", 2), ("l2", 8), ("lInf", 4), ("cos", 0.4):
        done = trtexec(cpu, *flags, f"--accuracyAlgorithm={algorithm}", "--accuracyThreshold=3", status=int(loss >= 3))
        assert f"Accuracy loss for tensor y: {loss} " in done.stdout


def test_refits_and_dumps(ferrule: Ferrule, tmp_path: Path) -> None:
    cpu, x = ferrule.on("cpu"), np.float32([[1, 2]])
    nodes = [helper.make_node("Mul", ["x", "w"], ["a/y"])]
    old, new = (cpu.save(make_model(nodes, {"x": x}, ["a/y"], {"w": x * gain})) for gain in (1, 5))
    x.tofile(tmp_path / "in")
    text = trtexec(
        cpu, f"--onnx={old}", "--refit", "--dumpRefit", "--dumpOptimizationProfile", "--saveEngine=e", *BRIEF
    ).stdout
    assert "weight w: float32 1x2" in text and "x (profile 0): min=1x2, opt=1x2, max=1x2" in text
    trtexec(cpu, "--loadEngine=e", f"--refitFromOnnx={new}", "--loadInputs=x:in", "--dumpRawBindingsToFile", *BRIEF)
    assert np.fromfile(tmp_path / "a_y.output.1.2.fp32.raw", np.float32).tolist() == [5, 20]
    again = ["--loadInputs=x:x.input.1.2.fp32.raw", "--dumpRawBindingsToFile"]
    assert "would overwrite" in trtexec(cpu, "--loadEngine=e", *again, status=2).stderr
    text = trtexec(cpu, "--loadEngine=e", "--getPlanVersionOnly").stdout
    assert "created with Ferrule" in text and "Throughput" not in text


def test_help_under_the_name_trtexec(ferrule: Ferrule) -> None:
    for flags in [], ["--help"]:
        done = subprocess.run(
            ["trtexec", *flags], executable=ferrule.binary, capture_output=True, text=True, check=True
        )
        assert "--minShapes=" in done.stdout


@pytest.mark.parametrize("start", [b"ftrt", b"ptrt"])
def test_a_tensorrt_plan_is_recognised(ferrule: Ferrule, tmp_path: Path, start: bytes) -> None:
    (tmp_path / "model.bin").write_bytes(start + bytes(200))
    for done in trtexec(ferrule, "--loadEngine=model.bin", status=1), ferrule("bench", "model.bin", status=1):
        assert "TensorRT plan" in done.stderr and "ONNX" in done.stderr


def product_flag(ferrule: Ferrule) -> str:
    square = np.eye(16, dtype=np.float32) + np.float32(1 / 3)
    model = make_model(
        [helper.make_node("MatMul", ["x", "w"], ["y"], "/net/product")], {"x": square}, ["y"], {"w": square}
    )
    return f"--onnx={ferrule.save(model)}"


def test_layer_precisions(gpu: Ferrule, tmp_path: Path) -> None:
    def outputs(*flags: str) -> Any:
        trtexec(gpu, product_flag(gpu), *flags, "--exportOutput=y.json", "--iterations=1", *BRIEF)
        return json.loads((tmp_path / "y.json").read_text())

    exact, half, pins = outputs("--noTF32"), outputs("--fp16"), "--layerPrecisions='/net/product':fp32,*:fp16"
    assert exact != half
    assert outputs("--fp16", pins, "--precisionConstraints=obey") == exact
    assert outputs("--fp16", pins, "--precisionConstraints=none") == half
    assert outputs("--fp16", pins, "--layerOutputTypes=*:fp16,/net/product:fp16") == exact
    assert outputs("--fp16", "--layerOutputTypes=/net/product:fp16+fp32") == exact
    assert outputs("--fp16", "--layerPrecisions=/net/product:fp32,/net/product:fp16") == half
    done = trtexec(gpu, product_flag(gpu), "--fp16", "--layerPrecisions=gone:fp32,/net/*:fp16", "--buildOnly")
    assert re.findall("no layer named '(.*)'", done.stderr) == ["gone"]


def test_timing_caches_and_compatibility(gpu: Ferrule, tmp_path: Path) -> None:
    flags = [product_flag(gpu), "--fp16", "--buildOnly", "--device=0", "--guard=off"]
    gpu(
        *flags,
        "--timingCacheFile=untimed",
        "--builderOptimizationLevel=0",
        "--hardwareCompatibilityLevel=ampere+",
        "--saveEngine=e.engine",
    )
    assert gpu.report("inspect", tmp_path / "e.engine")["portable"] and not (tmp_path / "untimed").exists()
    gpu(*flags, "--timingCacheFile=timed", "--builderOptimizationLevel=1")
    assert len((tmp_path / "timed").read_text().splitlines()) > 1
    (tmp_path / "foreign").write_bytes(bytes(range(1, 200)))
    assert "neither used nor changed" in gpu(*flags, "--timingCacheFile=foreign", "--builderOptimizationLevel=1").stderr
    assert (tmp_path / "foreign").read_bytes() == bytes(range(1, 200))
    for more, kept in (["--noBuilderCache"], False), ([], True):
        gpu(*flags, *more, "--builderOptimizationLevel=0", env={"FERRULE_CACHE": str(tmp_path / "cache")})
        assert (tmp_path / "cache").exists() == kept
    assert "99" in gpu(*flags, "--device=99", status=1).stderr


@pytest.mark.parametrize("graph", ["--useCudaGraph", "--noCudaGraph"])
@pytest.mark.parametrize("transfers", ["--noDataTransfers", "--includeDataTransfers"])
def test_graphs_and_transfers(gpu: Ferrule, tmp_path: Path, onnx_flag: str, graph: str, transfers: str) -> None:
    trtexec(gpu, onnx_flag, "--shapes=*:2x3", graph, transfers, "--exportTimes=times.json", *BRIEF)
    times = json.loads((tmp_path / "times.json").read_text())
    stages = [f"{end}{stage}Ms" for stage in ("Enq", "H2d", "Compute", "D2h") for end in ("start", "end")]
    assert set(times[0]) == {*stages, "h2dMs", "computeMs", "d2hMs", "latencyMs"}
    assert any(run["h2dMs"] + run["d2hMs"] > 0 for run in times) == (transfers == "--includeDataTransfers")
    assert times[-1]["latencyMs"] == pytest.approx(
        sum(times[-1][key] for key in ("h2dMs", "computeMs", "d2hMs")), abs=1e-4
    )


def test_layer_reports_of_a_gpu_engine(gpu: Ferrule, tmp_path: Path) -> None:
    reports = ["--dumpProfile", "--dumpLayerInfo", "--exportProfile=profile.json", "--exportLayerInfo=layers.json"]
    done = trtexec(gpu, product_flag(gpu), "--noTF32", "--verbose", *reports, *BRIEF)
    assert all("/net/product" in part for part in [*done.stdout.split("=== Profile"), done.stderr])
    count, timed = json.loads((tmp_path / "profile.json").read_text())
    assert set(count) == {"count"} and set(timed) == {"name", "timeMs", "averageMs", "medianMs", "percentage"}
    assert timed["name"] == "/net/product" and timed["averageMs"] == pytest.approx(timed["timeMs"] / count["count"])
    (layer,) = json.loads((tmp_path / "layers.json").read_text())["Layers"]
    assert set(layer) == {"Name", "LayerType", "Inputs", "Outputs", "TacticName", "StreamId", "Metadata"}
    assert set(layer["Inputs"][0]) == {"Name", "Dimensions", "Format/Datatype"}
    assert layer["Outputs"][0]["Dimensions"] == [16, 16] and "float32" in layer["Outputs"][0]["Format/Datatype"]


def test_refit_keeps_the_model(gpu: Ferrule, tmp_path: Path, onnx_flag: str) -> None:
    trtexec(gpu, onnx_flag, "--shapes=*:1x3", "--refit", "--saveEngine=e.engine", "--buildOnly")
    np.save(tmp_path / "five.npy", np.float32(5))
    gpu("refit", "e.engine", "-o", "f.engine", "--weights", "two=five.npy")
    ones = np.ones((1, 3), np.float32)
    assert gpu.run(tmp_path / "f.engine", {"a": ones, "b:0": ones})[0].tolist() == [[6, 6, 6]]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_narrow_types_need_scales(gpu: Ferrule, tmp_path: Path, precision: str) -> None:
    flags = [product_flag(gpu), f"--{precision}", "--fp16", "--saveEngine=e.engine", "--buildOnly"]
    np.save(tmp_path / "x.npy", np.linspace(-1, 1, 256, dtype=np.float32).reshape(16, 16))
    for data, chosen in ([], "fp16"), (["--samples=x.npy"], precision):
        trtexec(gpu, *flags, *data)
        assert gpu.report("inspect", tmp_path / "e.engine")["precision"] == chosen


def test_calibration_caches_as_people_have_them(ferrule: Ferrule, tmp_path: Path) -> None:
    """A scale of 1/2 rounds 0.7 to 0.5, which the product with an identity matrix shows."""
    feed, name = np.full((16, 16), 0.7, np.float32), "input:0"
    node = helper.make_node("MatMul", [name, "w"], ["y"])
    model = ferrule.save(make_model([node], {name: feed}, ["y"], {"w": np.eye(16, dtype=np.float32)}))
    clean = f"TRT-7000-EntropyCalibration2\n{name}: 3f000000\ny: 3f000000\n"
    flags = [f"--onnx={model}", "--int8", "--calib=cache", "--saveEngine=e.engine", "--buildOnly"]
    cpu = ferrule.on("cpu")
    for text in clean, "\ufeff" + clean.replace("\n", "\r\n"), "\n" + clean.replace("\n", " \n \n").rstrip():
        (tmp_path / "cache").write_bytes(text.encode())
        trtexec(cpu, *flags)
        np.testing.assert_allclose(cpu.run(tmp_path / "e.engine", {name: feed})[0], np.full((16, 16), 0.5), rtol=1e-5)
    (tmp_path / "cache").write_text(clean.replace("3f000000", "0.5"))
    assert "cache, line 2" in trtexec(cpu, *flags, status=1).stderr


def test_every_flag_has_a_test(ferrule: Ferrule) -> None:
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    flags = re.findall(r"^  (--\w+)", ferrule("help", "trtexec").stdout, re.MULTILINE)
    assert len(flags) > 50
    assert [flag for flag in flags if not re.search(rf"{flag}\b", tests)] == []


def test_shape_flags_give_the_values_of_a_shape_tensor(ferrule: Ferrule) -> None:
    feed = {"x": np.ones((1, 1), np.float32), "size": np.array([1, 1])}
    model = ferrule.save(make_model([helper.make_node("Expand", ["x", "size"], ["y"])], feed, ["y"]))
    ranges = ["--minShapes=size:1x1", "--optShapes=size:3x5", "--maxShapes=size:8x8"]
    dumped = [*BRIEF, "--dumpOutput"]
    assert "y: (3x5)" in trtexec(ferrule, f"--onnx={model}", *ranges, "--saveEngine=e.engine", *dumped).stdout
    assert "y: (3x5)" in trtexec(ferrule, "--loadEngine=e.engine", *dumped).stdout
    assert "y: (7x2)" in trtexec(ferrule, "--loadEngine=e.engine", "--shapes=size:7x2", *dumped).stdout
    said = trtexec(ferrule, f"--onnx={model}", "--optShapes=size:9x5", ranges[2], status=1).stderr
    assert "--optShapes gives shape tensor 'size' the value 9, which is above the 8 of --maxShapes" in said
    assert "fixed shape of 3 elements" in ferrule.refusal(model, "--input-values", "size=1,2,3")
    assert "cannot hold 1.5" in ferrule.refusal(model, "--input-values", "size=1.5,2")
