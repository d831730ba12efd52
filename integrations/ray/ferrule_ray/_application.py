"""The Ray Serve application."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ferrule.errors import InvalidArgumentError

from ._batching import check_padding, most_rows
from ._cluster import EngineSource, SharedEngine, open_engine
from ._protocol import describe_tensors

BATCH_WAIT_MS = 2.0
MAX_REQUEST_MB = 64.0
MOST_QUEUED = 1024  # beyond which a request gets 503


def application(
    engine: EngineSource,
    *,
    name: str = "model",
    replicas: int | None = None,
    padding: Mapping[str, float] | None = None,
    batch_wait_ms: float = BATCH_WAIT_MS,
    max_request_mb: float = MAX_REQUEST_MB,
) -> Any:
    """An application for `ray.serve.run`, which answers at /v2/models/NAME/infer. Call `ray.init` first.

    `padding` gives the value with which each of these inputs may be lengthened, so that unequal requests share a run.
    """
    from ray import serve

    from ._replica import Replica

    opened = open_engine(engine)
    describe_tensors([*opened.inputs, *opened.outputs])
    check_padding(opened, padding or {})
    if not re.fullmatch(r"[\w.-]+", name):
        raise InvalidArgumentError(f"the name '{name}' must be letters, digits, '_', '.' and '-'")
    if not (0 <= batch_wait_ms < math.inf and 0 < max_request_mb < math.inf):
        raise InvalidArgumentError("batch_wait_ms must be a number from 0 up, and max_request_mb one above 0")
    shared = SharedEngine.of(opened)
    deployment = serve.deployment(
        Replica,
        name=name,
        num_replicas=shared.workers(replicas),
        ray_actor_options=shared.resources(),
        max_ongoing_requests=max(2 * most_rows(opened), 8),
        max_queued_requests=MOST_QUEUED,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(shared, name, dict(padding or {}), batch_wait_ms, int(max_request_mb * 1e6))
