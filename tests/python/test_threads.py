"""Many contexts on several engines and devices, beside a build. `make race` runs this under ThreadSanitizer."""

import json
import subprocess

import pytest
from harness import Ferrule
from production_models import IMAGE_RANGES, TEXT_RANGES, image_model, text_model


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_threads_get_the_bits_that_one_does(ferrule: Ferrule, gpu: Ferrule, device: str) -> None:
    subject = gpu if device == "gpu" else ferrule.on("cpu")
    engines = [
        subject.build(image_model(), "--precision", "fp16", "--guard", "off", *IMAGE_RANGES),
        subject.build(text_model(), "--precision", "fp16", "--guard", "off", *TEXT_RANGES),
    ]
    runs = 20000 if subject.device == "cuda" else 60
    flags = ["--threads", "8" if subject.device == "cuda" else "4", "--runs", str(runs)]
    flags += ["--build", str(subject.save(image_model(1))), "--devices", "2" if subject.device == "standin" else "1"]
    settings = {"STANDIN_DEVICES": "2", "STANDIN_MEMORY_MB": "32", "FERRULE_THREADS": "3"}
    program = subject.binary.with_name("ferrule_stress")
    done = subprocess.run(
        [program, *flags, *engines], env=subject.environment | settings, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr[:8000]
    report = json.loads(done.stdout)
    assert (report["runs"], report["wrong"]) == (runs, 0)
    assert report["recovered"] is (True if device == "gpu" else None)
