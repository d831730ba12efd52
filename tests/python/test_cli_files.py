"""Arrays, pictures and labels as people have them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from cli_models import colour_classifier, identity, weighted_sum
from harness import Argument, Array, Ferrule
from numpy.random import Generator
from onnx import numpy_helper
from PIL import Image, ImageOps

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 8


def fed(ferrule: Ferrule, model: onnx.ModelProto, *arguments: Argument) -> Array:
    return ferrule.run(model, {}, *arguments)[0]


def refusal(ferrule: Ferrule, model: onnx.ModelProto, *arguments: Argument) -> str:
    return ferrule("run", ferrule.save(model), *ferrule.build_flags, *arguments, status=1).stderr


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8", "<f2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_in_any_order_and_float_type(ferrule: Ferrule, tmp_path: Path, dtype: str, order: Any) -> None:
    path = tmp_path / "données à = essai.npy"
    np.save(path, VALUES.astype(dtype, order=order))
    np.testing.assert_array_equal(fed(ferrule, identity([2, 3, 4]), "--input", f"x={path}"), VALUES, strict=True)


@pytest.mark.parametrize(
    "value", [np.array(3.5), np.zeros((0, 2), np.int8), np.array([2**64 - 1], np.uint64), np.array([True, False])]
)
def test_npy_round_trip(ferrule: Ferrule, value: Array) -> None:
    np.testing.assert_array_equal(ferrule.run(identity(value.shape, value.dtype), {"x": value})[0], value, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_floats_round_to_half_inputs(ferrule: Ferrule, rng: Generator, dtype: Any) -> None:
    ties_and_edges = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-25, 3e-8, 65519, -0.0, np.inf, np.nan]
    values = np.array([*ties_and_edges, *rng.standard_normal(500) * 10.0 ** rng.integers(-9, 4, 500)], np.float32)
    result = ferrule.run(identity([len(values)], dtype), {"x": values})[0]
    np.testing.assert_array_equal(result.astype(np.float32), values.astype(dtype).astype(np.float32))


def test_types_that_numpy_lacks_go_in_raw_and_come_out_widened(ferrule: Ferrule) -> None:
    values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(
        ferrule.run(identity([256], values.dtype), {"x": values})[0], values.astype(np.float32), strict=True
    )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_by_name_or_position(ferrule: Ferrule, tmp_path: Path, save: Callable[..., None]) -> None:
    a, b = VALUES[0].T, VALUES[1].T
    save(tmp_path / "named.npz", **{"b:0": b, "label": np.array("cat"), "a": a})
    save(tmp_path / "ordered.npz", a, b)
    for name in "named.npz", "ordered.npz":
        np.testing.assert_array_equal(fed(ferrule, weighted_sum(), name), 2 * a + b)


def test_pb(ferrule: Ferrule, tmp_path: Path) -> None:
    onnx.save_tensor(numpy_helper.from_array(VALUES), str(tmp_path / "x.pb"))
    np.testing.assert_array_equal(fed(ferrule, identity([2, 3, 4]), "x.pb"), VALUES)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.zeros(3, np.float32), "holds float32, but input 'x' takes int8"),
        (np.zeros(4, np.int8), "has the shape 4, but input 'x' takes 3"),
        (np.array([1, 2, 128]), "element 2 is 128, which does not fit int8"),
        (np.array(["a", "b", "c"]), "strings"),
        (np.array([{}, {}, {}]), "pickled"),
    ],
)
def test_arrays_that_do_not_fit(ferrule: Ferrule, tmp_path: Path, value: Array, words: str) -> None:
    np.save(tmp_path / "bad.npy", value)
    message = refusal(ferrule, identity([3], np.int8), "bad.npy")
    assert words in message and "bad.npy" in message


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb", ".jpg", ".png"])
def test_cut_files_and_impostors_are_named(ferrule: Ferrule, tmp_path: Path, rng: Generator, suffix: str) -> None:
    path, pixels = tmp_path / f"input{suffix}", rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)
    writers: dict[str, Callable[[], None]] = {
        ".npy": lambda: np.save(path, pixels),
        ".npz": lambda: np.savez_compressed(path, x=pixels),
        ".pb": lambda: onnx.save_tensor(numpy_helper.from_array(pixels), str(path)),
    }
    writers.get(suffix, lambda: Image.fromarray(pixels).save(path))()
    whole, model = path.read_bytes(), identity([32, 32, 3], np.uint8)
    damage = {whole[:size]: "" for size in (0, 9, 40, len(whole) * 3 // 4)}
    damage |= {b"version https://git-lfs.github.com/spec/v1\n": "Git LFS", b"<!DOCTYPE html><html>": "HTML"}
    for contents, words in damage.items():
        path.write_bytes(contents)
        message = refusal(ferrule, model, path.name).splitlines()[-1]
        assert path.name in message and words in message


# ---- Pictures ----


def noise(rng: Generator, height: int = 24, width: int = 16) -> Image.Image:
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))


def pixels_of(ferrule: Ferrule, path: Path) -> Array:
    return fed(ferrule, identity(["h", "w", 3], np.uint8), path, "--resize", "none")


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.JPG", "RGB", {}),
        ("a.jpeg", "RGB", {"progressive": True}),
        ("a.jpg", "L", {}),
        ("a.jpg", "CMYK", {}),
        ("really a png.jpg", "RGB", {"format": "PNG"}),
        ("a.png", "P", {}),
        ("a.png", "1", {}),
    ],
)
def test_kinds_of_picture(ferrule: Ferrule, tmp_path: Path, rng: Generator, name: str, mode: str, options: Any) -> None:
    noise(rng).convert(mode).save(tmp_path / name, **options)
    expected = np.asarray(Image.open(tmp_path / name).convert("RGB"))
    # Pillow carries its own libjpeg, whose rounding may differ from the system's.
    np.testing.assert_allclose(
        pixels_of(ferrule, tmp_path / name), expected, atol=1 if name.lower().startswith("a.j") else 0
    )


def test_deep_and_transparent_pictures(ferrule: Ferrule, tmp_path: Path) -> None:
    Image.fromarray(np.array([[0, 257 * 100, 65535, 514]] * 2, np.uint16)).save(tmp_path / "deep.png")
    assert pixels_of(ferrule, tmp_path / "deep.png")[0, :, 1].tolist() == [0, 100, 255, 2]
    Image.fromarray(np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 255, 51]]] * 2, np.uint8)).save(
        tmp_path / "clear.png"
    )
    assert pixels_of(ferrule, tmp_path / "clear.png")[0].tolist() == [[10, 20, 30], [255, 255, 255], [204, 204, 255]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(ferrule: Ferrule, tmp_path: Path, rng: Generator, orientation: int) -> None:
    exif = Image.Exif()
    exif[0x112] = orientation
    exif.endian = "<>"[orientation % 2]
    for path in tmp_path / "a.jpg", tmp_path / "a.png":
        noise(rng).save(path, exif=exif)
        np.testing.assert_allclose(
            pixels_of(ferrule, path), np.asarray(ImageOps.exif_transpose(Image.open(path))), atol=1
        )


@pytest.mark.parametrize("size", [(375, 500), (301, 47), (9, 11)])
def test_resizing_gives_pillows_bytes(ferrule: Ferrule, tmp_path: Path, rng: Generator, size: tuple[int, int]) -> None:
    picture, model = noise(rng, *size), identity([1, 56, 56, 3], np.uint8)
    picture.save(tmp_path / "a.png")

    def resized(width: int, height: int) -> Array:
        # Each pass rounds, and left to itself Pillow orders them by the picture's shape.
        rows_scaled = picture.resize((width, picture.height), Image.Resampling.BILINEAR)
        return np.asarray(rows_scaled.resize((width, height), Image.Resampling.BILINEAR))

    np.testing.assert_array_equal(fed(ferrule, model, "a.png", "--resize", "stretch")[0], resized(56, 56))

    height, width = (64 * side // min(size) for side in size)
    top, left = round((height - 56) / 2), round((width - 56) / 2)
    np.testing.assert_array_equal(
        fed(ferrule, model, "a.png")[0], resized(width, height)[top : top + 56, left : left + 56]
    )

    height, width = (round(56 * side / max(size)) for side in size)
    top, left, boxed = (56 - height) // 2, (56 - width) // 2, np.full((56, 56, 3), 114)
    boxed[top : top + height, left : left + width] = resized(width, height)
    np.testing.assert_array_equal(fed(ferrule, model, "a.png", "--resize", "letterbox")[0], boxed)


def test_normalisation(ferrule: Ferrule, tmp_path: Path, rng: Generator) -> None:
    picture, model = noise(rng), identity([1, 3, 24, 16])
    picture.save(tmp_path / "a.png")
    rgb = np.asarray(picture, np.float64)
    choices: list[tuple[list[str], Any]] = [
        ([], (rgb / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (["--mean", "0", "--std", "1"], rgb / 255),
        (["--bgr", "--mean", "104, 117, 123", "--std", "1"], rgb[..., ::-1] - [104, 117, 123]),
    ]
    for flags, expected in choices:
        np.testing.assert_allclose(fed(ferrule, model, "a.png", *flags)[0], expected.transpose(2, 0, 1), atol=1e-5)
    grey = fed(ferrule, identity([1, 1, 24, 16], np.uint8), "a.png")
    np.testing.assert_allclose(grey[0, 0], np.asarray(picture.convert("L")), atol=1)
    assert "0.485" in ferrule("run", ferrule.save(model), "a.png", *ferrule.build_flags).stderr
    assert "a.png is a picture" in refusal(ferrule, identity([1, 10]), "a.png")


@pytest.fixture
def colours(tmp_path: Path) -> Path:
    folder = tmp_path / "my pictures"
    folder.mkdir()
    for name, colour in ("1.png", "blue"), ("2.JPG", "red"), ("10.png", "lime"):
        Image.new("RGB", (20, 12), colour).save(folder / name)
    for stray in "Thumbs.db", ".DS_Store", "._1.png":
        (folder / stray).write_text("stray")
    return folder


@pytest.mark.parametrize("batch", ["n", 2])
def test_a_folder_of_pictures(ferrule: Ferrule, tmp_path: Path, colours: Path, batch: int | str) -> None:
    (tmp_path / "labels.txt").write_bytes("\ufeffred\r\n\r\ngrün \r\nblue\r\n\r\n".encode())
    arguments: list[Argument] = ["--input", f"x={colours}", "--labels", "labels.txt", "--samples", colours]
    results = ferrule.report("run", colour_classifier(batch), *arguments, "-o", "out")["results"]
    best = [(Path(result["input"]).name, result["classes"][0][0]["label"]) for result in results]
    assert best == [("1.png", "blue"), ("2.JPG", "red"), ("10.png", "grün")]
    scores = np.load(tmp_path / "out" / "10.png" / "output_0.npy")
    assert scores.shape == (1, 3)
    assert results[2]["classes"][0][0]["probability"] == pytest.approx(np.exp(scores).max() / np.exp(scores).sum())


def test_labels(ferrule: Ferrule, tmp_path: Path, colours: Path) -> None:
    model = ferrule.save(colour_classifier())
    (tmp_path / "config.json").write_text('{"id2label": {"2": "blue", "0": "red", "1": "green"}}')
    lines = ferrule(
        "run", model, colours / "1.png", "--labels", "config.json", "--top", 1, *ferrule.build_flags
    ).stdout.splitlines()
    assert len(lines) == 2 and lines[1].endswith("%  blue (class 2)")
    (tmp_path / "short.txt").write_text("red\ngreen\n")
    assert "short.txt has 2 labels" in refusal(ferrule, colour_classifier(), colours, "--labels", "short.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"), [("l.txt", "red\rgrün\r\n\t\nblé’s"), ("l.JSON", '["red", "grün",\r\n"blé’s"]')]
)
def test_label_encodings(ferrule: Ferrule, tmp_path: Path, colours: Path, encoding: str, name: str, text: str) -> None:
    (tmp_path / name).write_bytes(text.encode(encoding))
    results = ferrule.on("cpu").report("run", colour_classifier(), colours, "--labels", name)["results"]
    assert [result["classes"][0][0]["label"] for result in results] == ["blé’s", "red", "grün"]


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("l.txt", b"a\0b", "not UTF-8 text, from byte 2"),
        ("l.txt", "red\ngrün\nblue".encode("cp1252"), "not UTF-8 text, from byte 7 on. Save it as UTF-8"),
        ("l.txt", "赤\n緑\n青".encode("shift_jis"), "iconv -f"),
        ("l.json", '["r", "g", "b"]'.encode("utf-16"), "iconv -f UTF-16 -t UTF-8"),
        ("l.txt", b"\r\n", "no labels"),
        ("l.txt", b"<!doctype html>", "HTML"),
        ("l.json", b'["a",\n]', "not valid JSON: line 2"),
        ("l.json", b'{"1": "a"}', "no name for class 0"),
    ],
)
def test_bad_labels(ferrule: Ferrule, tmp_path: Path, colours: Path, name: str, contents: bytes, words: str) -> None:
    (tmp_path / name).write_bytes(contents)
    message = refusal(ferrule, colour_classifier(), colours, "--labels", name)
    assert name in message and words in message


@pytest.mark.parametrize("name", ["mon modèle.onnx", "a.engine"])
@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>\n<html>", "HTML"),
        (b"", "empty"),
    ],
)
def test_failed_downloads_of_models(ferrule: Ferrule, tmp_path: Path, name: str, contents: bytes, words: str) -> None:
    (tmp_path / name).write_bytes(contents)
    message = ferrule("inspect", name, status=1).stderr
    assert name in message and words in message
