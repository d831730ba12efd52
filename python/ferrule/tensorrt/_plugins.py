"""Loading plugin libraries, which must be Ferrule's own."""

from .._model import Path, load_plugin
from ._basics import ILogger, Logger, logged


class IPluginRegistry:
    plugin_creator_list = all_creators = ()  # TensorRT's own kind of plugin

    def __init__(self) -> None:
        self.logger: ILogger = Logger()

    def load_library(self, plugin_path: Path) -> Path | None:
        """Its operators stay loaded, for the whole process."""
        return plugin_path if logged(self.logger, False, load_plugin, plugin_path) else None


REGISTRY = IPluginRegistry()


def get_plugin_registry() -> IPluginRegistry:
    return REGISTRY


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> bool:
    """The NMS plugins are built in, so there is nothing to load."""
    REGISTRY.logger = logger or REGISTRY.logger
    return True
