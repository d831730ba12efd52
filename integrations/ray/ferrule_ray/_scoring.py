"""Scoring pictures with Ray Data."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import InvalidArgumentError, UnsupportedError, ValueFaultError

from ._batching import USUAL_ROWS
from ._cluster import EngineSource, SharedEngine, open_engine
from ._protocol import Array

# Pictures of the kinds that are not read get a row too, which says so.
EXTENSIONS = ["jpg", "jpeg", "jpe", "jfif", "png", "avif", "bmp", "gif", "heic", "jxl", "tif", "tiff", "webp"]
PICTURES_PER_CALL = 256


def rows_per_run(engine: ferrule.Engine) -> tuple[int, int]:
    """The fewest that the engine takes, and the most that it is given."""
    account = engine.describe()
    rows, *sides = account["inputs"][0]["shape"]
    for output in account["outputs"]:
        depends_on_data = not all(isinstance(x, int) for x in output["shape"][1:]) and all(
            isinstance(x, int) for x in sides
        )
        if output["shape"][:1] != [rows] or depends_on_data:
            raise UnsupportedError(f"output '{output['name']}' does not have a row of one size for each picture")
    ((least, tuned, most),) = engine.profiles[0].values()
    return least[0], min(max(tuned[0], USUAL_ROWS), most[0])


class PictureScorer:
    """A callable for `map_batches`. It turns the column "bytes" into one for each output, and "error".

    That is "" for a good picture. For one that cannot be read, or whose run meets a fault, it says why, and the outputs
    are NaN, or 0 if integers.
    """

    def __init__(
        self,
        engine: EngineSource | SharedEngine,
        *,
        resize: str = "crop",
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> None:
        from ._pictures import PictureReader

        self.engine = engine.load() if isinstance(engine, SharedEngine) else open_engine(engine)
        self.reader = PictureReader(self.engine, resize, mean, std, bgr)
        self.least_rows, self.most_rows = rows_per_run(self.engine)
        shapes = self.engine.create_context()
        shapes.set_shape(self.engine.inputs[0].name, (self.least_rows, *self.reader.shape))
        self.output_shapes = [shapes.get_shape(info.name) for info in self.engine.outputs]

    def run(self, pictures: Sequence[Array]) -> Sequence[Sequence[Array] | str]:
        """Each picture's row of each output. A run with a fault is halved, until only the picture at fault has it."""
        filled = [*pictures, *list(pictures[-1:]) * (self.least_rows - len(pictures))]
        try:
            return list(zip(*self.engine(np.stack(filled)), strict=True))[: len(pictures)] if pictures else []
        except ValueFaultError as fault:
            half = len(pictures) // 2
            return [*self.run(pictures[:half]), *self.run(pictures[half:])] if half else [str(fault)]

    def score(self, files: Sequence[bytes]) -> tuple[list[Array], list[str]]:
        from ._pictures import DAMAGE

        pictures, errors = {}, [""] * len(files)
        for row, data in enumerate(files):
            try:
                pictures[row] = self.reader.read(data).astype(self.reader.dtype, copy=False)
            except DAMAGE as error:
                unknown = str(error).startswith("cannot identify")
                errors[row] = "it is not a JPEG or PNG picture" if unknown else str(error) or repr(error)
        outputs = [
            np.full((len(files), *shape[1:]), np.nan if "float" in info.dtype.name else 0, info.dtype)
            for info, shape in zip(self.engine.outputs, self.output_shapes, strict=True)
        ]
        for row, result in zip(pictures, self.run(list(pictures.values())), strict=True):
            if isinstance(result, str):
                errors[row] = result
                continue
            for y, values in zip(outputs, result, strict=True):
                y[row] = values
        return outputs, errors

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        files, kept = batch["bytes"], {name: column for name, column in batch.items() if name != "bytes"}
        names = [info.name for info in self.engine.outputs]
        for name in {*kept, "error"}.intersection(names):
            raise InvalidArgumentError(f"output '{name}' has the name of another column")
        runs = [self.score(files[at : at + self.most_rows]) for at in range(0, max(len(files), 1), self.most_rows)]
        results = {name: np.concatenate([outputs[i] for outputs, _ in runs]) for i, name in enumerate(names)}
        return {**kept, **results, "error": [error for _, errors in runs for error in errors]}


def score_pictures(
    engine: EngineSource,
    folder: str | os.PathLike[str],
    *,
    workers: int | None = None,
    resize: str = "crop",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
) -> Any:
    """A lazy Ray Dataset with a row for each JPEG and PNG under `folder`: its "path", and `PictureScorer`'s columns.

    There is a worker for each GPU, or for each node if the engine is for the CPU, unless `workers` says otherwise. Call
    `ray.init` first.
    """
    import ray.data

    from ._pictures import PictureReader

    opened = open_engine(engine)
    PictureReader(opened, resize, mean, std, bgr)  # refuses here what each worker would
    rows = rows_per_run(opened)[1]
    shared = SharedEngine.of(opened)
    count = shared.workers(workers)
    # Readers reserve no CPU, since the workers may hold them all, so only their number limits them.
    pictures = ray.data.read_binary_files(
        os.fspath(folder), include_paths=True, file_extensions=EXTENSIONS, num_cpus=0, concurrency=count
    )
    return pictures.map_batches(
        PictureScorer,
        batch_size=rows * max(PICTURES_PER_CALL // rows, 1),
        compute=ray.data.ActorPoolStrategy(size=count),
        fn_constructor_args=[shared],
        fn_constructor_kwargs={"resize": resize, "mean": mean, "std": std, "bgr": bgr},
        **shared.resources(),
    )
