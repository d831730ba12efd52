// Engines, their inspectors, and the runtime that loads them.
#include "engine.h"

#include <cstring>

namespace nvinfer1 {
namespace ferrule_impl {

// ---- What is shared ----

int Loaded::indexOf(char const *name) const noexcept {
  int index = 0;
  for (Port const &port : ports) {
    if (name && port.name == name) return index;
    ++index;
  }
  return -1;
}

Port const &Loaded::port(char const *name) const {
  int const index = indexOf(name);
  if (index >= 0) return ports[index];
  std::string names;
  for (Port const &other : ports) names += (names.empty() ? "" : ", ") + quoted(other.name);
  throw Failure((name ? "the engine has no tensor " + quoted(name) : "the index is out of range") + "; it has " +
                names);
}

ferrule_shape Loaded::converted(Port const &port, ferrule_conversion conversion, ferrule_shape shape,
                                int64_t batch) const {
  check(ferrule_engine_convert_shape(handle.get(), port.name.c_str(), conversion, batch, &shape));
  return shape;
}

static void addPort(Loaded &loaded, ferrule_side side, int32_t index) {
  static char const *const formats[] = {"LINEAR", "CHW2", "HWC8",       "CHW4",     "CHW16", "CHW32", "DHWC8",
                                        "CDHW32", "HWC",  "DLA_LINEAR", "DLA_HWC4", "HWC16", "DHWC"};
  ferrule_tensor_info info{};
  info.struct_size = sizeof info;
  check(ferrule_engine_tensor_info(loaded.handle.get(), side, index, &info));
  if (loaded.indexOf(info.name) >= 0) return; // an input that is an output too
  Port &port = loaded.ports.emplace_back();
  port.name = info.name;
  port.isInput = side == FERRULE_INPUT;
  port.type = info.dtype;
  port.rank = port.shape.rank = info.rank;
  std::copy(info.dims, info.dims + info.rank, port.shape.dims);
  port.shape = loaded.converted(port, FERRULE_TO_NETWORK, port.shape); // which also checks the format
  json_t const *view =
      json_object_get(json_object_get(json_object_get(loaded.description.get(), "network"), "ports"), info.name);
  if (view) {
    port.format = static_cast<TensorFormat>(integerIn(view, "format"));
    port.vectorAxis = static_cast<int32_t>(integerIn(view, "vector_axis"));
    port.components = static_cast<int32_t>(integerIn(view, "components"));
    port.holdsShape = json_object_get(view, "offsets");
  }
  if (port.holdsShape) port.shape = {!listIn(view, "shape").empty(), {port.shape.rank}};
  port.formatText = std::string(port.format == TensorFormat::kLINEAR ? "Row major linear " : "Channel packed ") +
                    ferrule_dtype_name(port.type) + " format (k" + formats[static_cast<int>(port.format)] + ")";
}

// ---- Inspectors ----

class Inspector final : public IEngineInspector {
public:
  explicit Inspector(Loaded const &loaded)
      : mLayers(takeJson(created<char>(ferrule_engine_describe_layers, loaded.handle.get()))) {}

  int32_t layerCount() const { return static_cast<int32_t>(listIn(mLayers.get(), "Layers").size()); }

  char const *getLayerInformation(int32_t index, LayerInformationFormat format) const noexcept override {
    return guarded<char const *>(*this, nullptr, [&] {
      json_t *layer = json_array_get(json_object_get(mLayers.get(), "Layers"), static_cast<size_t>(index));
      if (!layer) throw Failure("the engine has no layer " + std::to_string(index));
      return (mText = format == LayerInformationFormat::kJSON ? textOf(layer) : asLine(layer)).c_str();
    });
  }

  char const *getEngineInformation(LayerInformationFormat format) const noexcept override {
    return guarded<char const *>(*this, nullptr, [&] {
      if (format == LayerInformationFormat::kJSON) return (mText = textOf(mLayers.get())).c_str();
      mText = "Layers:\n";
      for (json_t *layer : listIn(mLayers.get(), "Layers")) mText += asLine(layer);
      mText += "\nBindings:\n";
      for (json_t *name : listIn(mLayers.get(), "Bindings")) (mText += json_string_value(name)) += '\n';
      return mText.c_str();
    });
  }

private:
  static std::string asLine(json_t *layer) {
    std::string line;
    char const *key;
    json_t *value;
    json_object_foreach(layer, key, value) {
      line += (line.empty() ? "" : ", ") + std::string(key) + ": ";
      line += json_is_string(value) ? json_string_value(value) : textOf(value);
    }
    return line + '\n';
  }

  Json mLayers;
  mutable std::string mText;
};

// ---- Engines ----

class Engine final : public ICudaEngine {
public:
  std::shared_ptr<Loaded> const loaded;

  explicit Engine(std::shared_ptr<Loaded> shared) : loaded(std::move(shared)) {}
  ~Engine() override {
    if (loaded->owner == this) loaded->owner = nullptr;
  }

  char const *getName() const noexcept override {
    json_t const *network = json_object_get(description(), "network");
    return json_is_object(network) ? textIn(network, "name") : "Unnamed Network 0";
  }
  int32_t getNbLayers() const noexcept override {
    return guarded(*this, 0, [&] { return Inspector(*loaded).layerCount(); });
  }
  bool isRefittable() const noexcept override { return json_is_true(json_object_get(description(), "portable")); }
  int64_t getEngineStat(EngineStat stat) const noexcept override {
    return stat == EngineStat::kTOTAL_WEIGHTS_SIZE ? integerIn(description(), "weight_bytes") : 0;
  }
  int64_t getDeviceMemorySizeV2() const noexcept override { return integerIn(description(), "max_activation_bytes"); }

  IHostMemory *serialize() const noexcept override {
    return guarded<IHostMemory *>(*this, nullptr, [&] {
      void *bytes;
      size_t size;
      check(ferrule_engine_serialize(loaded->handle.get(), &bytes, &size));
      return new HostMemory(bytes, size);
    });
  }
  IEngineInspector *createEngineInspector() const noexcept override {
    return guarded<IEngineInspector *>(*this, nullptr, [&] { return madeBy(*this, new Inspector(*loaded)); });
  }
  IExecutionContext *createExecutionContext(ExecutionContextAllocationStrategy strategy) noexcept override {
    return guarded<IExecutionContext *>(*this, nullptr, [&] { return createContext(*this, strategy); });
  }

  // ---- Tensors ----

  int32_t getNbIOTensors() const noexcept override { return static_cast<int32_t>(loaded->ports.size()); }
  char const *getIOTensorName(int32_t index) const noexcept override {
    return index >= 0 && index < getNbIOTensors() ? loaded->ports[index].name.c_str() : nullptr;
  }
  TensorIOMode getTensorIOMode(char const *name) const noexcept override {
    int const index = loaded->indexOf(name);
    return index < 0                      ? TensorIOMode::kNONE
           : loaded->ports[index].isInput ? TensorIOMode::kINPUT
                                          : TensorIOMode::kOUTPUT;
  }
  Dims getTensorShape(char const *name) const noexcept override {
    return guarded(*this, kNoDims, [&] { return toDims(loaded->port(name).shape); });
  }
  DataType getTensorDataType(char const *name) const noexcept override {
    return guarded(*this, DataType::kFLOAT, [&] {
      loaded->port(name).typeWasAsked = true;
      return fromFerrule(loaded->port(name).type);
    });
  }
  bool isShapeInferenceIO(char const *name) const noexcept override { return member(name, &Port::holdsShape, false); }
  TensorFormat getTensorFormat(char const *name, int32_t) const noexcept override {
    return member(name, &Port::format, TensorFormat::kLINEAR);
  }
  int32_t getTensorVectorizedDim(char const *name, int32_t) const noexcept override {
    return member(name, &Port::vectorAxis, -1);
  }
  int32_t getTensorComponentsPerElement(char const *name, int32_t) const noexcept override {
    return member(name, &Port::components, -1);
  }
  int32_t getTensorBytesPerComponent(char const *name, int32_t) const noexcept override {
    return guarded(*this, -1, [&] { return static_cast<int32_t>(ferrule_dtype_size(loaded->port(name).type)); });
  }
  char const *getTensorFormatDesc(char const *name, int32_t) const noexcept override {
    return guarded<char const *>(*this, nullptr, [&] { return loaded->port(name).formatText.c_str(); });
  }

  // ---- Profiles ----

  int32_t getNbOptimizationProfiles() const noexcept override {
    return ferrule_engine_profile_count(loaded->handle.get());
  }
  Dims getProfileShape(char const *name, int32_t profile, OptProfileSelector select) const noexcept override {
    return guarded(*this, kNoDims, [&] {
      Port const &port = loaded->port(name);
      return toDims(port.holdsShape ? port.shape : point(port, profile, select));
    });
  }
  int32_t const *getProfileTensorValues(char const *name, int32_t profile,
                                        OptProfileSelector select) const noexcept override {
    return profileValues(mNarrowValues, name, profile, select);
  }
  int64_t const *getProfileTensorValuesV2(char const *name, int32_t profile,
                                          OptProfileSelector select) const noexcept override {
    return profileValues(mWideValues, name, profile, select);
  }

  // ---- Bindings. Those of later profiles are named "NAME [profile K]". ----

  bool hasImplicitBatchDimension() const noexcept override { return loaded->maxBatch; }
  int32_t getMaxBatchSize() const noexcept override { return std::max(loaded->maxBatch, 1); }
  char const *getBindingName(int32_t binding) const noexcept override {
    if (binding < getNbIOTensors() || binding >= getNbBindings()) return getIOTensorName(binding);
    std::lock_guard const locked(mLock);
    std::string const name = getTensorOfBinding(binding), profile = std::to_string(binding / getNbIOTensors());
    return mBindingNames.try_emplace(binding, name + " [profile " + profile + "]").first->second.c_str();
  }
  int32_t getBindingIndex(char const *name) const noexcept override {
    for (int32_t binding = 0; name && binding < getNbBindings(); ++binding)
      if (!std::strcmp(getBindingName(binding), name)) return binding;
    return guarded(*this, -1, [&] { return loaded->port(name), -1; });
  }

private:
  using Point = std::tuple<int, int32_t, OptProfileSelector>;

  json_t const *description() const { return loaded->description.get(); }

  template <typename T> T member(char const *name, T Port::*which, T failed) const noexcept {
    return guarded(*this, failed, [&] { return loaded->port(name).*which; });
  }

  ferrule_shape point(Port const &port, int32_t profile, OptProfileSelector select) const {
    ferrule_shape shape{port.rank, {}};
    auto const place = [&](OptProfileSelector own) { return select == own ? shape.dims : nullptr; };
    check(ferrule_engine_shape_range(loaded->handle.get(), profile, port.name.c_str(), place(OptProfileSelector::kMIN),
                                     place(OptProfileSelector::kOPT), place(OptProfileSelector::kMAX)));
    return loaded->converted(port, FERRULE_TO_NETWORK, shape);
  }

  template <typename T>
  T const *profileValues(std::map<Point, std::vector<T>> &kept, char const *name, int32_t profile,
                         OptProfileSelector select) const noexcept {
    return guarded<T const *>(*this, nullptr, [&] {
      if (!loaded->port(name).holdsShape) throw Failure(quoted(name) + " is not a shape tensor");
      ferrule_shape const values = point(loaded->port(name), profile, select);
      std::lock_guard const locked(mLock);
      return kept.try_emplace({loaded->indexOf(name), profile, select}, values.dims, values.dims + values.rank)
          .first->second.data();
    });
  }

  mutable std::mutex mLock; // of these, which are filled as they are asked for
  mutable std::map<int32_t, std::string> mBindingNames;
  mutable std::map<Point, std::vector<int32_t>> mNarrowValues;
  mutable std::map<Point, std::vector<int64_t>> mWideValues;
};

ICudaEngine *createEngine(Object const &maker, ferrule_engine *handle, IGpuAllocator *allocator) {
  auto const loaded = std::make_shared<Loaded>();
  loaded->handle.reset(handle);
  loaded->allocator = allocator;
  loaded->description = takeJson(created<char>(ferrule_engine_describe, handle));
  loaded->maxBatch =
      static_cast<int32_t>(integerIn(json_object_get(loaded->description.get(), "network"), "max_batch"));
  for (ferrule_side side : {FERRULE_INPUT, FERRULE_OUTPUT})
    for (int32_t i = 0; i < ferrule_engine_tensor_count(handle, side); ++i) addPort(*loaded, side, i);
  Engine *engine = madeBy(maker, new Engine(loaded));
  loaded->owner = engine;
  return engine;
}

std::unique_ptr<ICudaEngine> createView(std::shared_ptr<Loaded> loaded) {
  return std::make_unique<Engine>(std::move(loaded));
}
std::shared_ptr<Loaded> loadedOf(ICudaEngine const &engine) { return static_cast<Engine const &>(engine).loaded; }

// ---- The runtime ----

class Runtime final : public IRuntime {
public:
  ICudaEngine *deserializeCudaEngine(void const *bytes, size_t size, IPluginFactory *) noexcept override {
    return guarded<ICudaEngine *>(*this, nullptr, [&] {
      if (getDLACore() > 0) throw Failure("the DLA is not supported", FERRULE_UNSUPPORTED);
      OptionsHandle const options = optionsFor(*this);
      return createEngine(*this, created<ferrule_engine>(ferrule_engine_deserialize, bytes, size, options.get()),
                          getGpuAllocator());
    });
  }
  ICudaEngine *deserializeCudaEngine(IStreamReader &reader) noexcept override {
    return readAll([&](void *to, int64_t bytes) { return reader.read(to, bytes); });
  }
  ICudaEngine *deserializeCudaEngine(IStreamReaderV2 &reader) noexcept override {
    return readAll([&](void *to, int64_t bytes) { return reader.read(to, bytes, nullptr); });
  }

private:
  template <typename Read> ICudaEngine *readAll(Read read) noexcept {
    constexpr int64_t kBlock = 1 << 20;
    return guarded<ICudaEngine *>(*this, nullptr, [&] {
      std::vector<char> bytes;
      for (int64_t got = 1; got > 0;) {
        size_t const size = bytes.size();
        bytes.resize(size + kBlock);
        got = std::min(read(bytes.data() + size, kBlock), kBlock);
        bytes.resize(size + static_cast<size_t>(std::max<int64_t>(got, 0)));
      }
      return deserializeCudaEngine(bytes.data(), bytes.size(), nullptr);
    });
  }
};

} // namespace ferrule_impl

IRuntime *createInferRuntime(ILogger &logger) noexcept {
  return ferrule_impl::createWithLogger<ferrule_impl::Runtime>(logger);
}

ISerializationConfig *ICudaEngine::createSerializationConfig() noexcept {
  return ferrule_impl::guarded<ISerializationConfig *>(*this, nullptr, [] { return new ISerializationConfig; });
}

IRuntimeConfig *ICudaEngine::createRuntimeConfig() noexcept {
  return ferrule_impl::guarded<IRuntimeConfig *>(*this, nullptr, [] { return new IRuntimeConfig; });
}

} // namespace nvinfer1
