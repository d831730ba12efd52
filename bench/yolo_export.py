"""Check that ultralytics, unmodified, exports engines that predict as its PyTorch model does.

    python3 bench/yolo_export.py FOLDER [CASE...]

It needs a GPU, ultralytics and the opt-in `tensorrt` package, but no network: it trains a small detector on drawn
shapes, unless FOLDER already holds one. Prints one JSON line per case, and fails if detections differ.
"""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

SIDE, CLASSES, PICTURES = 96, ("box", "disc", "wedge"), 32
CASES: dict[str, dict[str, Any]] = {
    "fp16": {"quantize": 16},
    "int8": {"quantize": 8},
    "dynamic": {"quantize": 16, "dynamic": True, "batch": 4},
    "int8-dynamic": {"quantize": 8, "dynamic": True, "batch": 4},
    "nms": {"quantize": 16, "nms": True},
}
# Each confident detection of one model must be among the other's, with its class and at least this overlap.
CONFIDENT, REPORTED, OVERLAP = 0.5, 0.25, 0.85


def stay_offline(folder: Path) -> None:
    """Must come before ultralytics is imported. It would fetch a font, so it is given one."""
    settings = folder / "Ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), settings / "Arial.ttf")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    import ultralytics

    ultralytics.settings.update(sync=False)


def draw(rng: np.random.Generator, width: int = SIDE, height: int = SIDE) -> tuple[Image.Image, list[list[float]]]:
    """A shape in each half of the picture, and their labels: class, centre and size."""
    picture, labels = Image.fromarray(rng.integers(0, 90, (height, width, 3), np.uint8)), []
    pen = ImageDraw.Draw(picture)
    for left in (0, width // 2):
        kind, w, h = int(rng.integers(len(CLASSES))), int(rng.integers(22, 44)), int(rng.integers(22, 56))
        x, y = left + int(rng.integers(width // 2 - w)), int(rng.integers(height - h))
        colour = tuple(int(rng.integers(200, 256) if band == kind else rng.integers(140)) for band in range(3))
        if CLASSES[kind] == "wedge":
            pen.polygon([(x, y + h), (x + w, y + h), (x + w // 2, y)], colour)
        else:
            (pen.rectangle if CLASSES[kind] == "box" else pen.ellipse)((x, y, x + w, y + h), colour)
        labels.append([kind, (x + w / 2) / width, (y + h / 2) / height, w / width, h / height])
    return picture, labels


def train(architecture: str, path: Path, steps: int = 400) -> None:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    rng, device = np.random.default_rng(0), "cuda" if torch.cuda.is_available() else "cpu"
    model = DetectionModel(architecture, nc=len(CLASSES), verbose=False).to(device).train()
    model.args, model.names = get_cfg(), dict(enumerate(CLASSES))
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        pictures, labels = zip(*(draw(rng) for _ in range(8)), strict=True)
        rows = torch.tensor([[number, *label] for number, some in enumerate(labels) for label in some], device=device)
        pixels = torch.from_numpy(np.stack(pictures)).to(device).permute(0, 3, 1, 2) / 255
        loss, _ = model({"img": pixels, "batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]})
        optimiser.zero_grad()
        loss.sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        schedule.step()
    model.criterion = None
    torch.save({"model": model.cpu().eval().half(), "train_args": {"task": "detect", "imgsz": SIDE}}, path)


def write_dataset(folder: Path) -> Path:
    rng = np.random.default_rng(1)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number in range(PICTURES):
        picture, labels = draw(rng)
        picture.save(folder / "images" / f"{number}.png")
        (folder / "labels" / f"{number}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in labels))
    path = folder / "shapes.yaml"
    path.write_text(json.dumps({"path": str(folder), "train": "images", "val": "images", "names": CLASSES}))
    return path


def detections(model: Any, batches: list[list[Image.Image]], device: str) -> list[Any]:
    """For each picture, rows of corners, confidence and class."""
    results = []
    for batch in batches:
        size = (batch[0].height, batch[0].width)
        results += model.predict(batch, imgsz=size, conf=REPORTED, device=device, verbose=False)
    return [result.boxes.data.float().cpu() for result in results]


def matches(some: Any, others: Any) -> list[tuple[float, float]]:
    """For each confident detection, its best overlap with one of its class, and the gap between their confidences."""
    found = []
    for row in some[some[:, 4] >= CONFIDENT]:
        alike = others[others[:, 5] == row[5]]
        overlaps = zip(box_iou(row[None, :4], alike[:, :4])[0].tolist(), alike[:, 4].tolist(), strict=True)
        overlap, confidence = max(overlaps, default=(0.0, 0.0))
        found.append((overlap, abs(confidence - float(row[4]))))
    return found


def check(weights: Path, case: str, device: str, file_format: str) -> bool:
    from ultralytics import YOLO

    options, folder = dict(CASES[case]), weights.parent / case
    folder.mkdir(exist_ok=True)
    if options["quantize"] == 8:
        options["data"] = str(write_dataset(folder))
    start = time.perf_counter()
    exported = YOLO(shutil.copy(weights, folder)).export(format=file_format, imgsz=SIDE, device=device, **options)
    seconds, rng = time.perf_counter() - start, np.random.default_rng(2)
    shapes = [(4, SIDE, SIDE), (1, 128, 64), (3, 96, 160)] * 4 if options.get("dynamic") else [(1, SIDE, SIDE)] * 32
    batches = [[draw(rng, width, height)[0] for _ in range(count)] for count, width, height in shapes]
    wanted, got = (detections(YOLO(path, task="detect"), batches, device) for path in (weights, exported))
    pairs = [pair for a, b in zip(wanted, got, strict=True) for pair in matches(a, b) + matches(b, a)]
    figures = {
        "export_s": round(seconds, 1),
        "pytorch_detections": sum(map(len, wanted)),
        "engine_detections": sum(map(len, got)),
        "least_overlap": round(min((overlap for overlap, _ in pairs), default=0), 4),
        "largest_confidence_gap": round(max((gap for _, gap in pairs), default=1), 4),
    }
    passed = len(pairs) >= len(wanted) and figures["least_overlap"] >= OVERLAP
    print(json.dumps({"case": case, "passed": passed, **figures}), flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--architecture", default="yolo11n.yaml")
    parser.add_argument("--device", default="0")
    parser.add_argument("--format", default="engine", help="onnx, with --device cpu, tries this script without a GPU")
    arguments = parser.parse_args()
    stay_offline(arguments.folder.resolve())
    weights = arguments.folder.resolve() / Path(arguments.architecture).with_suffix(".pt").name
    if not weights.exists():
        train(arguments.architecture, weights)
    passed = [check(weights, case, arguments.device, arguments.format) for case in arguments.cases]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
