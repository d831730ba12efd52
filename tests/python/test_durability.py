"""Kills, full disks, shared and damaged caches: none of them changes an engine's bytes or damages a file."""

import resource
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from harness import Ferrule
from production_models import IMAGE_RANGES, image_model

OLD = b"an engine from before"


@dataclass
class Build:
    """One tuned build on the stand-in, whose times repeat, and what it wrote with nothing in its way."""

    command: list[str | Path]
    environment: dict[str, str]
    engine: bytes = b""
    seconds: float = 0
    cache: Path = Path()

    def start(
        self, output: Path, cache: Path, limit: int | None = None, fatal: bool = True, **settings: str
    ) -> "subprocess.Popen[str]":
        """No file grows past `limit` bytes. A write that tries kills the process or, like a full disk, fails."""

        def restrict() -> None:
            if limit is not None:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        environment = {**self.environment, "FERRULE_CACHE": str(cache), **settings}
        command = [*self.command, "-o", output]
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=restrict)

    def result(self, output: Path, cache: Path, **settings: str) -> bytes:
        process = self.start(output, cache, None, True, **settings)
        log = process.communicate()[1]
        assert process.returncode == 0, log
        return output.read_bytes()


def files_in(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def build(module_ferrule: Ferrule) -> Build:
    if module_ferrule.device == "cuda":
        pytest.skip("a card's times do not repeat")
    standin = module_ferrule.on("standin")
    flags = ["--device", "cuda", "--precision", "fp16", "--level", "1", "--strict", *IMAGE_RANGES]
    command: list[str | Path] = [standin.binary, "build", standin.save(image_model()), *flags]
    build = Build(command, standin.environment | {"STANDIN_SKIP_REPLAYS": "1"}, cache=standin.new_path())
    build.result(standin.new_path(), standin.new_path())  # which leaves the stand-in's compiler nothing to write
    start = time.monotonic()
    build.engine = build.result(standin.new_path(), build.cache)
    build.seconds = time.monotonic() - start
    return build


def test_an_engine_depends_on_neither_the_cache_nor_the_threads(build: Build, tmp_path: Path) -> None:
    assert build.result(tmp_path / "warm", build.cache) == build.engine
    for threads in ["1", "5"]:
        assert build.result(tmp_path / "cold", tmp_path / threads, FERRULE_THREADS=threads) == build.engine


def test_a_timing_cache_decides_the_engine(build: Build, tmp_path: Path) -> None:
    """The card is four times as slow as the one that was timed, and nothing is timed again."""
    shutil.copy(build.cache / "timings.txt", tmp_path)
    assert build.result(tmp_path / "engine", tmp_path, STANDIN_SLOWDOWN="4") == build.engine
    assert build.result(tmp_path / "engine", tmp_path / "empty", STANDIN_SLOWDOWN="4") != build.engine


@pytest.mark.slow
def test_a_hundred_kills_damage_nothing(build: Build, tmp_path: Path, rng: np.random.Generator) -> None:
    whole = files_in(build.cache)
    sizes = [len(content) for content in whole.values()]
    output, cache = tmp_path / "out" / "model.engine", tmp_path / "cache"
    output.parent.mkdir()
    during_writes = kills = 0
    while kills < 100:
        output.write_bytes(OLD)
        if kills % 10 == 0:
            shutil.rmtree(cache, ignore_errors=True)
        # Two in three die within a write: of a cache entry, or else of the engine.
        limit = int(rng.integers(rng.choice(sizes) if kills % 3 else len(build.engine)))
        timed = kills % 3 == 2
        with build.start(output, cache, None if timed else min(limit, len(build.engine) - 1)) as process:
            if timed:
                time.sleep(rng.uniform(0, build.seconds / 4))
                process.kill()
            process.communicate()
        assert process.returncode in ((0, -signal.SIGKILL) if timed else (-signal.SIGXFSZ,))
        kills += process.returncode != 0
        during_writes += not timed
        assert output.read_bytes() in (OLD, build.engine)
        assert all(
            whole[name] == content
            for name, content in files_in(cache).items()
            if name.parts[0] == "kernels" and name.suffix != ".tmp"
        )
        if kills % 10 == 9:
            assert build.result(output, cache) == build.engine
    assert during_writes >= 50


def test_a_full_disk_leaves_the_old_engine_and_no_litter(build: Build, tmp_path: Path) -> None:
    output = tmp_path / "model.engine"
    output.write_bytes(OLD)
    process = build.start(output, tmp_path / "cache", limit=10, fatal=False)
    assert f"cannot write {output}" in process.communicate()[1]
    assert process.returncode == 1
    assert files_in(tmp_path) == {Path(output.name): OLD}


def test_parallel_builds_share_a_cache(build: Build, tmp_path: Path) -> None:
    processes = [build.start(tmp_path / f"{i % 2}.engine", tmp_path / "cache") for i in range(4)]
    for process in processes:
        assert "warning" not in process.communicate()[1]
        assert process.returncode == 0
    assert {path.read_bytes() for path in tmp_path.glob("*.engine")} == {build.engine}
    assert files_in(tmp_path / "cache") == files_in(build.cache)


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "folders"])
def test_a_damaged_cache_only_costs_time(build: Build, tmp_path: Path, damage: str) -> None:
    cache = tmp_path / "cache"
    shutil.copytree(build.cache, cache)
    for name, content in files_in(cache).items():
        middle = len(content) // 2
        if damage == "folders":  # which can be neither read nor replaced, even by root
            (cache / name).unlink()
            (cache / name).mkdir()
        else:
            rest = bytes([content[middle] ^ 1]) + content[middle + 1 :] if damage == "flipped" else b""
            (cache / name).write_bytes(b"" if damage == "emptied" else content[:middle] + rest)
    build.result(tmp_path / "engine", cache)  # which the guard passes, whichever timings are left
    shutil.rmtree(cache / "timings.txt", ignore_errors=True)
    shutil.copy(build.cache / "timings.txt", cache)
    assert build.result(tmp_path / "engine", cache) == build.engine


def test_a_cache_that_cannot_be_made_only_costs_time(build: Build, tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    assert build.result(tmp_path / "engine", tmp_path / "file" / "cache") == build.engine
