"""Scoring pictures with Ray Data."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import InvalidArgumentError, UnsupportedError

from ._cluster import EngineSource, SharedEngine, open_engine
from ._protocol import Array

EXTENSIONS = ["jpg", "jpeg", "png"]
USUAL_ROWS = 32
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

    That is "" for a good picture. For one that cannot be read it says why, and the outputs are NaN, or 0 if integers.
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

    def score(self, files: Sequence[bytes]) -> tuple[list[Array], list[str]]:
        from ._pictures import DAMAGE

        pixels = np.zeros((max(len(files), self.least_rows), *self.reader.shape), self.reader.dtype)
        errors = [""] * len(files)
        for row, data in enumerate(files):
            try:
                pixels[row] = self.reader.read(data)
            except DAMAGE as error:
                unknown = str(error).startswith("cannot identify")
                errors[row] = "it is not a JPEG or PNG picture" if unknown else str(error) or repr(error)
        outputs = [y[: len(files)] for y in self.engine(pixels)]
        for y in outputs:
            y[np.array(errors, bool)] = np.nan if "float" in y.dtype.name else 0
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
