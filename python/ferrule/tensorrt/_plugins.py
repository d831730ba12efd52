"""The plugin registry: Ferrule's built-in plugins, and those of libraries that were compiled against its headers."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from .._model import Buffer, Path, load_plugin
from .._native import create, library, take_json
from .._tensors import DTYPE_CODES, Array, HostTensors, numpy_dtype
from ._basics import Reporting, Sealed
from ._enums import EngineCapability, PluginFieldType, TensorRTPhase
from ._interfaces import ILogger, Logger

FIELD_TYPES = {
    **{
        name: PluginFieldType[name.upper()]
        for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64")
    },
    **{"uint8": PluginFieldType.CHAR, "bfloat16": PluginFieldType.BF16, "float8_e4m3fn": PluginFieldType.FP8},
}


class PluginField:
    def __init__(self, name: str = "", data: Any = None, type: PluginFieldType = PluginFieldType.UNKNOWN) -> None:
        self.name, self.data, self.type = name, data, type

    @property
    def size(self) -> int:
        return 0 if self.data is None else np.asarray(memoryview(self.data)).size

    def _array(self, declared: PluginFieldType) -> Array:
        """The data's bytes as the field's type, which is how a plugin in C++ reads them."""
        given = self.data if isinstance(self.data, np.ndarray | np.generic) else memoryview(self.data)
        array = np.ascontiguousarray(given).reshape(-1)
        asked = declared if self.type == PluginFieldType.UNKNOWN else self.type
        name = next((name for name, kind in FIELD_TYPES.items() if kind == asked), None)
        dtype = numpy_dtype(DTYPE_CODES[name]) if name else array.dtype
        if array.dtype.kind in "SU" or array.itemsize == 1:
            return array.view(np.uint8).view(dtype if name else np.uint8)
        if array.dtype != dtype and (dtype.kind in "iu" and not np.array_equal(array.astype(dtype), array)):
            raise TypeError(f"field '{self.name}' is {asked}, which cannot hold its {array.dtype} data")
        return array.astype(dtype)


class PluginFieldCollection(list[PluginField]): ...


PluginFieldCollection_ = PluginFieldCollection


class IPluginV2:
    """These classes let a script that defines a plugin in Python be imported. To use that plugin is an error."""


class IPluginV2Ext(IPluginV2): ...


class IPluginV2DynamicExt(IPluginV2Ext): ...


class IPluginV3: ...


class IPluginCapability: ...


class IPluginV3OneCore(IPluginCapability): ...


class IPluginV3OneBuild(IPluginCapability): ...


class IPluginV3OneBuildV2(IPluginV3OneBuild): ...


class IPluginV3OneRuntime(IPluginCapability): ...


class IPluginResource: ...


class IPluginResourceContext: ...


class IExprBuilder: ...


class IDimensionExpr: ...


class DimsExprs(list[IDimensionExpr]): ...


class PluginTensorDesc: ...


class DynamicPluginTensorDesc: ...


class Plugin(Sealed, IPluginV2DynamicExt, IPluginV3):
    """It carries its fields to a network. The library makes the real plugin from them."""

    def __init__(self, entry: dict[str, Any], fields: dict[str, Array]) -> None:
        self._entry, self._fields = entry, fields
        self._fix(plugin_type=entry["name"], plugin_version=entry["version"], plugin_namespace=entry["namespace"])

    def clone(self) -> "Plugin":
        return self

    def _tensors(self, shape_inputs: Iterable[int]) -> HostTensors:
        if self._entry["built_in"]:
            return HostTensors(self._fields)
        own = {f"plugin_{key}": np.frombuffer(self._entry[key].encode(), np.uint8) for key in ("version", "namespace")}
        own["tensorrt_plugin_shape_input_indices"] = np.array(list(shape_inputs), np.int64)
        return HostTensors({**self._fields, **own, "ferrule.exact": np.zeros(0, np.uint8)})


class IPluginCreatorInterface(Sealed):
    _entry: dict[str, Any]  # in the library's list

    def create_plugin(
        self, name: str, field_collection: Sequence[PluginField], phase: TensorRTPhase = TensorRTPhase.BUILD
    ) -> Plugin:
        declared = {field.name: field.type for field in self.field_names}
        given = [field for field in field_collection if field.data is not None]
        return Plugin(self._entry, {f.name: f._array(declared.get(f.name, f.type)).copy() for f in given})


class IPluginCreator(IPluginCreatorInterface):
    def deserialize_plugin(self, name: str, serialized_plugin: Buffer) -> Plugin:
        return Plugin(self._entry, {"ferrule.serialized": np.frombuffer(bytes(serialized_plugin), np.uint8)})


class IPluginCreatorV3One(IPluginCreatorInterface): ...


def creator_of(entry: dict[str, Any]) -> IPluginCreatorInterface:
    creator = IPluginCreatorV3One() if entry.get("interface") == 3 else IPluginCreator()
    fields = [
        PluginField(f["name"], None, FIELD_TYPES.get(f["type"], PluginFieldType.UNKNOWN)) for f in entry["fields"]
    ]
    creator._fix(_entry=entry, name=entry["name"], field_names=PluginFieldCollection(fields))
    creator._fix(plugin_version=entry["version"], plugin_namespace=entry["namespace"])
    return creator


class IPluginRegistry(Reporting):
    _settings: ClassVar = {"logger": Logger(), "parent_search_enabled": True}

    @property
    def all_creators(self) -> list[IPluginCreatorInterface]:
        return list(map(creator_of, take_json(create(library.ferrule_plugin_list))))

    all_creators_recursive = all_creators
    plugin_creator_list = property(lambda self: [x for x in self.all_creators if isinstance(x, IPluginCreator)])

    def get_creator(self, type: str, version: str, plugin_namespace: str = "") -> IPluginCreatorInterface | None:
        """The built-in plugins are in every namespace."""
        for creator in self.all_creators:
            is_there = creator.plugin_namespace == plugin_namespace or creator._entry["built_in"]
            if is_there and (creator.name, creator.plugin_version) == (type, version):
                return creator
        return None

    get_plugin_creator = get_creator

    def register_creator(self, creator: Any, plugin_namespace: str = "") -> bool:
        return self._refuse(f"{type(creator).__name__}, a plugin creator that is written in Python,")

    def deregister_creator(self, creator: Any) -> bool:
        return self._refuse("deregister_creator")

    def load_library(self, plugin_path: Path) -> Path | None:
        """Its plugins stay loaded, for the whole process."""
        return plugin_path if self._succeeds(load_plugin, plugin_path) else None

    def deregister_library(self, handle: Any) -> None:
        self._warn("a plugin library stays loaded")


REGISTRY = IPluginRegistry()


def get_plugin_registry() -> IPluginRegistry:
    return REGISTRY


def get_builder_plugin_registry(capability: EngineCapability) -> IPluginRegistry:
    return REGISTRY


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> bool:
    """The built-in plugins are always there."""
    REGISTRY.logger = logger or REGISTRY.logger
    return True
