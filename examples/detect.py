"""Draw the objects that DETR finds in a picture.

    python3 examples/detect.py street.jpg -o boxes.png

The first run fetches facebook/detr-resnet-50 and exports it, which needs torch and transformers. Later runs load the
saved engine, and need only Pillow. One engine takes pictures of any proportions.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import ferrule

HUB_NAME = "facebook/detr-resnet-50"
SHORT_SIDE, LONGEST, SHORTEST = 800, 1333, 64
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)


def export(model_file: Path, labels_file: Path) -> None:
    import torch
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained(HUB_NAME).eval()

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, pixels: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            outputs = self.model(pixels, mask)
            return outputs.logits, outputs.pred_boxes

    torch.onnx.export(
        Detector().eval(),
        (torch.zeros(1, 3, 256, 320), torch.ones(1, 256, 320, dtype=torch.long)),
        model_file,
        input_names=["pixel_values", "pixel_mask"],
        output_names=["logits", "boxes"],
        dynamic_axes={"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}},
        opset_version=17,
        dynamo=False,
    )
    labels_file.write_text(json.dumps(model.config.id2label))


def load_engine(folder: Path, device: str | None) -> tuple[ferrule.Engine, dict[str, str]]:
    folder.mkdir(parents=True, exist_ok=True)
    model_file, labels_file = folder / "detr.onnx", folder / "labels.json"
    engine_file = folder / f"detr-{device or 'default'}.engine"
    if not labels_file.exists():
        export(model_file, labels_file)
    if not engine_file.exists():
        sizes = [(SHORTEST, SHORTEST), (SHORT_SIDE, SHORT_SIDE), (LONGEST, LONGEST)]
        leading = {"pixel_values": [1, 3], "pixel_mask": [1]}
        shapes = {name: [[*extents, *size] for size in sizes] for name, extents in leading.items()}
        ferrule.build(model_file, precision="fp16", device=device, shapes=shapes).save(engine_file)
    return ferrule.load(engine_file, device=device), json.loads(labels_file.read_text())


def detect(engine: ferrule.Engine, picture: Image.Image, threshold: float) -> list[tuple[int, float, list[float]]]:
    """Each object's class, score, and left, top, right and bottom in the picture's pixels."""
    scale = min(SHORT_SIDE / min(picture.size), LONGEST / max(picture.size))
    width, height = (max(round(side * scale), SHORTEST) for side in picture.size)
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), np.float32) / 255
    pixels = ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]
    logits, boxes = (output[0] for output in engine(pixels, np.ones((1, height, width), np.int64)))
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores = (powers / powers.sum(axis=1, keepdims=True))[:, :-1]  # the last class is "nothing"
    centres, halves = boxes[:, :2] * picture.size, boxes[:, 2:] * picture.size / 2
    corners = np.hstack([centres - halves, centres + halves])
    found = np.flatnonzero(scores.max(axis=1) > threshold)
    return [(int(scores[query].argmax()), float(scores[query].max()), corners[query].tolist()) for query in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("boxes.png"))
    parser.add_argument("--threshold", type=float, default=0.7)
    parser.add_argument("--device", help="cpu or cuda; by default the GPU if there is one")
    parser.add_argument("--folder", type=Path, default=Path("build/examples"), help="keeps the model and the engine")
    args = parser.parse_args()
    if args.output.resolve() == args.picture.resolve():
        parser.error("--output would overwrite the picture")
    try:
        picture = ImageOps.exif_transpose(Image.open(args.picture)).convert("RGB")
        engine, labels = load_engine(args.folder, args.device)
        found, pen = detect(engine, picture, args.threshold), ImageDraw.Draw(picture)
        for label, score, box in found:
            caption, colour = f"{labels[str(label)]} {score:.2f}", f"hsv({label * 67 % 360}, 90%, 100%)"
            print(caption, *(round(edge) for edge in box))
            pen.rectangle(box, outline=colour, width=max(picture.width // 300, 2))
            pen.text((max(box[0], 0) + 4, max(box[1], 0) + 3), caption, colour, stroke_width=1, stroke_fill="black")
        picture.save(args.output)
    except (OSError, ValueError, ferrule.Error) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
