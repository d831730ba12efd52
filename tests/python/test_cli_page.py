"""The page that --html writes, in a browser. Those tests skip where Chromium is not installed."""

import html
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Ferrule, make_model, unavailable
from onnx import helper

CHROMIUM = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)
needs_chromium = pytest.mark.usefixtures("chromium")
MARKUP = '</script><img src=x onerror="window.ran=1"><!-- @data@'

HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const text = (selector) => document.querySelector(selector).textContent;
const shown = () => all("tbody tr").filter((row) => !row.hidden).map((row) => row.cells[1].textContent);
const click = (element) => element.dispatchEvent(new MouseEvent("click", { bubbles: true }));
const press = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
const type = (words) => Object.assign(all("#search")[0], { value: words }).dispatchEvent(new Event("input"));
"""


@pytest.fixture
def chromium() -> None:
    if CHROMIUM is None:
        unavailable("Chromium is not installed")


def in_browser(page: Path, script: str) -> Any:
    """Runs the body of a function once the page has drawn itself, and gives what it returns."""
    driven = page.with_name("driven.html")
    answer = f"document.body.textContent = JSON.stringify((() => {{ {HELPERS} {script} }})());"
    driven.write_text(f"{page.read_text()}<script>{answer}</script>")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--enable-logging=stderr"]
    command = [str(CHROMIUM), *flags, f"--user-data-dir={page.parent / 'profile'}", "--dump-dom", driven.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert "CONSOLE" not in done.stderr, done.stderr
    return json.loads(html.unescape(done.stdout.split("<body>")[1].split("</body>")[0]))


def diamond() -> onnx.ModelProto:
    """Three products, of which the first feeds both others."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"], "first"),
        helper.make_node("MatMul", ["a", "a"], ["b"], MARKUP),
        helper.make_node("MatMul", ["b", "a"], ["y"], "last"),
    ]
    square = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    return make_model(nodes, {"x": square}, ["y"], {"w": square})


def test_the_description_says_which_kernel_feeds_which(gpu: Ferrule) -> None:
    report = gpu.report("inspect", diamond(), "--precision", "fp32")
    first, second, last = report["kernels"]
    buffers = {buffer["number"]: buffer for buffer in report["buffers"]}
    assert second["reads"] == first["writes"] and set(last["reads"]) == {*first["writes"], *second["writes"]}
    assert [buffers[number]["name"] for number in first["reads"] + last["writes"]] == ["x", "y"]
    a, b = buffers[first["writes"][0]], buffers[second["writes"][0]]
    assert (a["first"], a["last"], b["first"], b["last"]) == (0, 2, 1, 2)
    assert a["bytes"] >= 1024 and abs(a["offset"] - b["offset"]) >= 1024


def test_one_kernel_of_a_layer_serves_the_tuned_shape(ferrule: Ferrule, tmp_path: Path) -> None:
    gpu, engine = ferrule.on("standin"), tmp_path / "e.engine"
    gpu.environment["STANDIN_PROCESSORS"] = "132"  # On a small card, one tiling is best for every batch.
    square = np.ones((256, 256), np.float32)
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "product")
    model = make_model([node], {"x": square}, ["y"], {"w": square}, shapes={"x": ["n", 256]})
    shapes = ["--min-shape", "1x256", "--opt-shape", "2x256", "--max-shape", "8192x256"]
    gpu("build", gpu.save(model), "-o", engine, "--arch", "sm_90", "--precision", "fp16", "--guard", "off", *shapes)
    kernels = [kernel for kernel in gpu.report("inspect", engine)["kernels"] if "gemm" in kernel["tactic"]]
    timed = gpu.report("bench", engine, "--profile", "--iterations", 1, "--warm-up", 0)["kernels"]
    ran = [kernel["configuration"] for kernel in timed if "gemm" in kernel["tactic"]]
    assert len(kernels) > 1 and [kernel["configuration"] for kernel in kernels if kernel["reached"]] == ran


@needs_chromium
def test_a_measured_engine(gpu: Ferrule, tmp_path: Path) -> None:
    gpu.report("bench", diamond(), "--precision", "fp32", "--iterations", 2, "--html", "page.html")
    seen = in_browser(
        tmp_path / "page.html",
        """
        const seen = { rows: shown(), verdict: text("#verdict summary") };
        seen.times = all("tbody tr").map((row) => row.cells[4].textContent);
        const shapes = ["#graph g", "#graph path", "#roofline circle:not(.untimed)", "#memory rect"];
        seen.shapes = shapes.map((selector) => all(selector).length);
        click(all("#graph [data-kernel] rect")[1]);
        seen.clicked = [text("#details dd"), all(".chosen").length];
        press("ArrowDown");
        seen.next = text("#details dd");
        type("FIRST float32");
        seen.found = [shown(), all("#graph .unmatched").length, text("#details dd")];
        type("");
        click(all("th button")[0]);
        seen.reversed = shown();
        seen.injected = all("img").length + (window.ran ?? 0);
        seen.loaded = performance.getEntriesByType("resource").length;
        return seen;
        """,
    )
    assert seen["rows"] == ["first", MARKUP, "last"] == seen["reversed"][::-1]
    assert seen["verdict"].startswith("Guard: agrees") and all(time.endswith(" µs") for time in seen["times"])
    assert seen["shapes"] == [5, 5, 3, 2]
    assert (seen["clicked"], seen["next"], seen["found"]) == ([MARKUP, 4], "last", [["first"], 2, "first"])
    assert (seen["injected"], seen["loaded"]) == (0, 0)


@needs_chromium
@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True])
def test_two_thousand_kernels(ferrule: Ferrule, tmp_path: Path, on_gpu: bool) -> None:
    nodes = [helper.make_node("MatMul", [f"t{i}", f"t{i // 2}"], [f"t{i + 1}"], f"layer.{i}.") for i in range(2000)]
    model = make_model(nodes, {"t0": np.zeros((2, 2), np.float32)}, ["t2000"])
    flags = ["--guard", "off", "--precision", "fp32", "--html", "page.html", *(["--arch", "sm_90"] * on_gpu)]
    ferrule.on("standin" if on_gpu else "cpu").report("inspect", model, *flags)
    script = """
        const rows = shown().length;
        type("layer.1999.");
        const pane = all(".scroll")[0].getBoundingClientRect(), box = all("#graph .chosen")[0].getBoundingClientRect();
        const buffers = all("#memory rect").length || text("#memory-note");
        return [rows, shown(), pane.top <= box.top && box.bottom <= pane.bottom, buffers];
    """
    buffers = 1999 if on_gpu else "A CPU engine has no memory plan."
    assert in_browser(tmp_path / "page.html", script) == [2000, ["layer.1999."], True, buffers]
