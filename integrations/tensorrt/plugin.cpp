// TensorRT's plugin interfaces, each behind the one class Plugin.
#include "plugin.h"

#include <algorithm>
#include <cstring>

namespace nvinfer1 {

IPluginCreatorInterface::~IPluginCreatorInterface() = default;

namespace ferrule_impl {

// ---- Fields ----

ferrule_dtype toFerrule(PluginFieldType type) {
  static int const types[] = {FERRULE_FLOAT16,
                              FERRULE_FLOAT32,
                              FERRULE_FLOAT64,
                              FERRULE_INT8,
                              FERRULE_INT16,
                              FERRULE_INT32,
                              FERRULE_UINT8,
                              0,
                              0,
                              FERRULE_BFLOAT16,
                              FERRULE_INT64,
                              FERRULE_FLOAT8_E4M3FN};
  return static_cast<ferrule_dtype>(static_cast<size_t>(type) < std::size(types) ? types[static_cast<size_t>(type)]
                                                                                 : 0);
}

size_t fieldBytes(PluginFieldType type, int64_t length) {
  auto const count = static_cast<size_t>(std::max<int64_t>(length, 0));
  if (type == PluginFieldType::kINT4 || type == PluginFieldType::kFP4) return (count + 1) / 2;
  return count *
         (type == PluginFieldType::kDIMS ? sizeof(Dims) : std::max<size_t>(ferrule_dtype_size(toFerrule(type)), 1));
}

void Fields::add(std::string name, PluginFieldType type, int32_t length, void const *data) {
  auto const *first = static_cast<char const *>(data);
  std::vector<char> bytes(first, first + (data ? fieldBytes(type, length) : 0));
  bytes.push_back(0);
  mFields.push_back({std::move(name), type, data ? std::max(length, 0) : 0, std::move(bytes)});
}

PluginFieldCollection const *Fields::collection() {
  mViews.clear();
  for (Field const &field : mFields)
    mViews.emplace_back(field.name.c_str(), field.data.data(), field.type, static_cast<int32_t>(field.length));
  mCollection = {static_cast<int32_t>(mViews.size()), mViews.data()};
  return &mCollection;
}

std::vector<ferrule_tensor> Fields::tensors() const {
  std::vector<ferrule_tensor> all;
  for (Field const &field : mFields)
    all.push_back({field.name.c_str(), toFerrule(field.type), 1, &field.length, field.data.data()});
  return all;
}

// Each field is its name and a zero, its type and its length as int32, and its data.
std::vector<char> Fields::pack() const {
  std::vector<char> bytes;
  for (Field const &field : mFields) {
    int32_t const head[] = {static_cast<int32_t>(field.type), static_cast<int32_t>(field.length)};
    bytes.insert(bytes.end(), field.name.c_str(), field.name.c_str() + field.name.size() + 1);
    bytes.insert(bytes.end(), reinterpret_cast<char const *>(head), reinterpret_cast<char const *>(head) + sizeof head);
    bytes.insert(bytes.end(), field.data.begin(), field.data.end() - 1);
  }
  return bytes;
}

Fields Fields::unpack(char const *bytes, size_t size) {
  Fields fields;
  auto const take = [&](size_t count) {
    if (count > size) throw Failure("its stored fields are damaged", FERRULE_INVALID_ENGINE);
    size -= count;
    return std::exchange(bytes, bytes + count);
  };
  while (size) {
    char const *name = take(strnlen(bytes, size) + 1);
    int32_t head[2];
    std::memcpy(head, take(sizeof head), sizeof head);
    auto const type = static_cast<PluginFieldType>(head[0]);
    fields.add(name, type, head[1], take(fieldBytes(type, head[1])));
  }
  return fields;
}

// ---- What the interfaces share ----

static void require(int32_t status, char const *method) {
  if (status) throw Failure(std::string(method) + " returned " + std::to_string(status));
}

static std::string orEmpty(char const *text) { return text ? text : ""; }

static std::vector<PluginTensorDesc> plainDescs(Operands const &operands) {
  std::vector<PluginTensorDesc> descs;
  for (DynamicPluginTensorDesc const &operand : operands.all) descs.push_back(operand.desc);
  return descs;
}

class DriverAllocator final : public IGpuAllocator, public IPluginResourceContext {
public:
  void *allocate(uint64_t size, uint64_t, AllocatorFlags) override {
    void *memory = nullptr;
    return ferrule_device_allocate(size, &memory) ? nullptr : memory;
  }
  bool deallocate(void *memory) override { return ferrule_device_free(memory), true; }
  IGpuAllocator *getGpuAllocator() const noexcept override { return const_cast<DriverAllocator *>(this); }
  IErrorRecorder *getErrorRecorder() const noexcept override { return nullptr; }
};

// It is never destroyed, as a plugin may use it while the process ends.
static DriverAllocator &driverAllocator() {
  static auto *const allocator = new DriverAllocator;
  return *allocator;
}

// ---- Version 2 ----

class PluginV2 : public Plugin {
public:
  explicit PluginV2(IPluginV2 *plugin) : mPlugin(plugin) {}
  ~PluginV2() override {
    if (mIsStarted && extended()) extended()->detachFromContext();
    if (mIsInitialized) mPlugin->terminate();
  }

  Identity identity() const override {
    return {orEmpty(mPlugin->getPluginType()), orEmpty(mPlugin->getPluginVersion()),
            orEmpty(mPlugin->getPluginNamespace())};
  }
  int32_t outputCount() const override { return mPlugin->getNbOutputs(); }
  std::unique_ptr<Plugin> clone() const override { return wrapPlugin(mPlugin->clone()); }
  DataType narrowed(DataType type) const override {
    return type == DataType::kINT64 ? DataType::kINT32 : type == DataType::kBF16 ? DataType::kFLOAT : type;
  }

  std::vector<DataType> outputTypes(std::vector<DataType> const &inputs) const override {
    std::vector<DataType> types(static_cast<size_t>(outputCount()), inputs.empty() ? DataType::kFLOAT : inputs[0]);
    for (size_t i = 0; extended() && i < types.size(); ++i)
      types[i] =
          extended()->getOutputDataType(static_cast<int32_t>(i), inputs.data(), static_cast<int32_t>(inputs.size()));
    return types;
  }

  std::vector<char> serialize() override {
    initialize();
    std::vector<char> bytes(mPlugin->getSerializationSize());
    if (!bytes.empty()) mPlugin->serialize(bytes.data());
    return bytes;
  }

  void start() override {
    initialize();
    if (extended()) extended()->attachToContext(nullptr, nullptr, &driverAllocator());
    mIsStarted = true;
  }

  static PluginVersion versionOf(IPluginV2 const &plugin) {
    return static_cast<PluginVersion>(plugin.getTensorRTVersion() >> 24);
  }

protected:
  IPluginV2Ext *extended() const {
    return versionOf(*mPlugin) == PluginVersion::kV2 ? nullptr : static_cast<IPluginV2Ext *>(mPlugin.get());
  }
  Owned<IPluginV2, destroyPlugin> const mPlugin;

private:
  void initialize() {
    require(mPlugin->initialize(), "initialize");
    mIsInitialized = true;
  }
  bool mIsInitialized = false, mIsStarted = false;
};

// IPluginV2, IPluginV2Ext and IPluginV2IOExt, which take the first axis as a batch size and need the others constant.
class BatchedPlugin final : public PluginV2 {
public:
  using PluginV2::PluginV2;

  std::vector<DimsExprs> outputShapes(std::vector<DimsExprs> const &inputs, std::vector<DimsExprs> const &,
                                      IExprBuilder &builder) override {
    std::vector<Dims> shapes;
    for (DimsExprs const &input : inputs) {
      if (!input.nbDims) throw Failure("its inputs must have a batch axis");
      Dims &dims = shapes.emplace_back(Dims{input.nbDims - 1, {}});
      for (int32_t axis = 1; axis < input.nbDims; ++axis) {
        if (!input.d[axis]->isConstant()) throw Failure("only the batch may vary, unless it is an IPluginV2DynamicExt");
        dims.d[axis - 1] = input.d[axis]->getConstantValue();
      }
    }
    std::vector<DimsExprs> outputs;
    for (int32_t i = 0; i < outputCount(); ++i) {
      Dims const dims = mPlugin->getOutputDimensions(i, shapes.data(), static_cast<int32_t>(shapes.size()));
      if (dims.nbDims < 0 || dims.nbDims >= Dims::MAX_DIMS) throw Failure("getOutputDimensions gives no valid shape");
      DimsExprs &output =
          outputs.emplace_back(DimsExprs{dims.nbDims + 1, {inputs.empty() ? builder.constant(1) : inputs[0].d[0]}});
      for (int32_t axis = 0; axis < dims.nbDims; ++axis) output.d[axis + 1] = builder.constant(dims.d[axis]);
    }
    return outputs;
  }

  bool supports(int32_t position, Operands const &operands) override {
    std::vector<PluginTensorDesc> const descs = withoutBatch(operands);
    if (withFormats())
      return withFormats()->supportsFormatCombination(position, descs.data(), operands.inputCount,
                                                      operands.outputCount());
    return !isFloat(descs[position].type) || (descs[position].type == floatType(descs) &&
                                              mPlugin->supportsFormat(descs[position].type, TensorFormat::kLINEAR));
  }

  void configure(Operands const &operands) override {
    std::vector<PluginTensorDesc> const descs = withoutBatch(operands);
    int32_t const inputs = operands.inputCount, outputs = operands.outputCount(), batch = batchOf(operands.all[0].max);
    std::vector<Dims> dims;
    std::vector<DataType> types;
    for (PluginTensorDesc const &desc : descs) dims.push_back(desc.dims), types.push_back(desc.type);
    auto const broadcasts = std::make_unique<bool[]>(descs.size());
    if (withFormats())
      withFormats()->configurePlugin(descs.data(), inputs, descs.data() + inputs, outputs);
    else if (extended())
      extended()->configurePlugin(dims.data(), inputs, dims.data() + inputs, outputs, types.data(),
                                  types.data() + inputs, broadcasts.get(), broadcasts.get(), TensorFormat::kLINEAR,
                                  batch);
    else
      mPlugin->configureWithFormat(dims.data(), inputs, dims.data() + inputs, outputs, floatType(descs),
                                   TensorFormat::kLINEAR, batch);
  }

  size_t workspace(Operands const &operands) const override {
    return mPlugin->getWorkspaceSize(batchOf(operands.all[0].max));
  }
  void reshape(Operands const &) override {}

  void enqueue(Operands const &operands, void *const *addresses, void *workspace, cudaStream_t stream) override {
    require(mPlugin->enqueue(batchOf(operands.all[0].desc.dims), addresses, addresses + operands.inputCount, workspace,
                             stream),
            "enqueue");
  }

private:
  static int32_t batchOf(Dims const &dims) { return static_cast<int32_t>(dims.d[0]); }
  static bool isFloat(DataType type) { return type == DataType::kFLOAT || type == DataType::kHALF; }

  // The older interfaces have one type for all their float tensors.
  static DataType floatType(std::vector<PluginTensorDesc> const &descs) {
    auto const found = std::find_if(descs.begin(), descs.end(), [](auto const &desc) { return isFloat(desc.type); });
    return found == descs.end() ? DataType::kFLOAT : found->type;
  }

  static std::vector<PluginTensorDesc> withoutBatch(Operands const &operands) {
    std::vector<PluginTensorDesc> descs = plainDescs(operands);
    for (PluginTensorDesc &desc : descs) {
      std::rotate(desc.dims.d, desc.dims.d + 1, std::end(desc.dims.d));
      desc.dims.d[Dims::MAX_DIMS - 1] = 0;
      --desc.dims.nbDims;
    }
    return descs;
  }

  IPluginV2IOExt *withFormats() const {
    return versionOf(*mPlugin) == PluginVersion::kV2_IOEXT ? static_cast<IPluginV2IOExt *>(mPlugin.get()) : nullptr;
  }
};

class DynamicPlugin final : public PluginV2 {
public:
  using PluginV2::PluginV2;

  std::vector<DimsExprs> outputShapes(std::vector<DimsExprs> const &inputs, std::vector<DimsExprs> const &,
                                      IExprBuilder &builder) override {
    std::vector<DimsExprs> outputs;
    for (int32_t i = 0; i < outputCount(); ++i)
      outputs.push_back(own().getOutputDimensions(i, inputs.data(), static_cast<int32_t>(inputs.size()), builder));
    return outputs;
  }

  bool supports(int32_t position, Operands const &o) override {
    return own().supportsFormatCombination(position, plainDescs(o).data(), o.inputCount, o.outputCount());
  }
  void configure(Operands const &o) override {
    own().configurePlugin(o.all.data(), o.inputCount, o.outputs(), o.outputCount());
  }

  size_t workspace(Operands const &o) const override {
    std::vector<PluginTensorDesc> const descs = plainDescs(o);
    return own().getWorkspaceSize(descs.data(), o.inputCount, descs.data() + o.inputCount, o.outputCount());
  }

  void reshape(Operands const &operands) override {
    configure(operands);
    mDescs = plainDescs(operands);
  }

  void enqueue(Operands const &o, void *const *addresses, void *workspace, cudaStream_t stream) override {
    require(own().enqueue(mDescs.data(), mDescs.data() + o.inputCount, addresses, addresses + o.inputCount, workspace,
                          stream),
            "enqueue");
  }

private:
  IPluginV2DynamicExt &own() const { return static_cast<IPluginV2DynamicExt &>(*mPlugin); }
  std::vector<PluginTensorDesc> mDescs;
};

// ---- Version 3 ----

class PluginV3 final : public Plugin {
public:
  explicit PluginV3(IPluginV3 *plugin) : mPlugin(plugin) {}

  Identity identity() const override {
    auto const &core = capability<IPluginV3OneCore>(PluginCapabilityType::kCORE);
    return {orEmpty(core.getPluginName()), orEmpty(core.getPluginVersion()), orEmpty(core.getPluginNamespace())};
  }
  int32_t outputCount() const override { return building().getNbOutputs(); }
  std::unique_ptr<Plugin> clone() const override { return wrapPlugin(mPlugin->clone()); }

  std::vector<DataType> outputTypes(std::vector<DataType> const &inputs) const override {
    std::vector<DataType> types(static_cast<size_t>(outputCount()));
    require(
        building().getOutputDataTypes(types.data(), outputCount(), inputs.data(), static_cast<int32_t>(inputs.size())),
        "getOutputDataTypes");
    return types;
  }

  std::vector<DimsExprs> outputShapes(std::vector<DimsExprs> const &inputs, std::vector<DimsExprs> const &shapeInputs,
                                      IExprBuilder &builder) override {
    std::vector<DimsExprs> outputs(static_cast<size_t>(outputCount()));
    for (int32_t i = 0; building().getInterfaceInfo().major >= 2 && i < outputCount(); ++i)
      if (static_cast<IPluginV3OneBuildV2 &>(building()).getAliasedInput(i) >= 0)
        throw Failure("an output that is one of the inputs is not supported", FERRULE_UNSUPPORTED);
    require(building().getOutputShapes(inputs.data(), static_cast<int32_t>(inputs.size()), shapeInputs.data(),
                                       static_cast<int32_t>(shapeInputs.size()), outputs.data(), outputCount(),
                                       builder),
            "getOutputShapes");
    return outputs;
  }

  bool supports(int32_t position, Operands const &o) override {
    return building().supportsFormatCombination(position, o.all.data(), o.inputCount, o.outputCount());
  }

  void configure(Operands const &o) override {
    require(building().configurePlugin(o.all.data(), o.inputCount, o.outputs(), o.outputCount()), "configurePlugin");
    std::vector<int32_t> tactics(static_cast<size_t>(std::max(building().getNbTactics(), 0)));
    if (!tactics.empty())
      require(building().getValidTactics(tactics.data(), static_cast<int32_t>(tactics.size())), "getValidTactics");
    mTactic = tactics.empty() ? 0 : tactics[0];
    mWorkspace = building().getWorkspaceSize(o.all.data(), o.inputCount, o.outputs(), o.outputCount());
  }

  size_t workspace(Operands const &) const override { return mWorkspace; }

  // One that is made for running cannot be asked for its tactic or its workspace, so those come first.
  std::vector<char> serialize() override {
    Fields fields;
    PluginFieldCollection const *given = running().getFieldsToSerialize();
    for (int32_t i = 0; given && i < given->nbFields; ++i)
      fields.add(orEmpty(given->fields[i].name), given->fields[i].type, given->fields[i].length, given->fields[i].data);
    std::vector<char> bytes = fields.pack();
    int64_t const head[] = {mTactic, static_cast<int64_t>(mWorkspace)};
    bytes.insert(bytes.begin(), reinterpret_cast<char const *>(head),
                 reinterpret_cast<char const *>(head) + sizeof head);
    return bytes;
  }

  static std::unique_ptr<Plugin> deserialize(IPluginCreatorV3One &creator, char const *bytes, size_t size) {
    int64_t head[2];
    if (size < sizeof head) throw Failure("its stored fields are damaged", FERRULE_INVALID_ENGINE);
    std::memcpy(head, bytes, sizeof head);
    auto const fields = std::make_shared<Fields>(Fields::unpack(bytes + sizeof head, size - sizeof head));
    std::unique_ptr<Plugin> plugin =
        wrapPlugin(creator.createPlugin(creator.getPluginName(), fields->collection(), TensorRTPhase::kRUNTIME));
    plugin->origin = fields;
    static_cast<PluginV3 &>(*plugin).mTactic = static_cast<int32_t>(head[0]);
    static_cast<PluginV3 &>(*plugin).mWorkspace = static_cast<size_t>(head[1]);
    return plugin;
  }

  void start() override {
    IPluginV3 *const attached = running().attachToContext(&driverAllocator());
    if (!attached) throw Failure("attachToContext gives no plugin");
    if (attached != mPlugin.get()) mUnattached = std::exchange(mPlugin, std::unique_ptr<IPluginV3>(attached));
    require(running().setTactic(mTactic), "setTactic");
  }

  void reshape(Operands const &o) override {
    mDescs = plainDescs(o);
    require(running().onShapeChange(mDescs.data(), o.inputCount, mDescs.data() + o.inputCount, o.outputCount()),
            "onShapeChange");
  }

  void enqueue(Operands const &o, void *const *addresses, void *workspace, cudaStream_t stream) override {
    require(running().enqueue(mDescs.data(), mDescs.data() + o.inputCount, addresses, addresses + o.inputCount,
                              workspace, stream),
            "enqueue");
  }

private:
  template <typename Capability> Capability &capability(PluginCapabilityType type) const {
    IPluginCapability *const found = mPlugin->getCapabilityInterface(type);
    if (!found) throw Failure("it lacks one of the core, build and runtime capabilities");
    return static_cast<Capability &>(*found);
  }
  IPluginV3OneBuild &building() const { return capability<IPluginV3OneBuild>(PluginCapabilityType::kBUILD); }
  IPluginV3OneRuntime &running() const { return capability<IPluginV3OneRuntime>(PluginCapabilityType::kRUNTIME); }

  std::unique_ptr<IPluginV3> mUnattached, mPlugin;
  std::vector<PluginTensorDesc> mDescs;
  int32_t mTactic = 0;
  size_t mWorkspace = 0;
};

// ---- Making them ----

std::unique_ptr<Plugin> wrapPlugin(IPluginV2 *plugin) {
  if (!plugin) throw Failure("its creator or its clone gives no plugin");
  if (PluginV2::versionOf(*plugin) == PluginVersion::kV2_DYNAMICEXT) return std::make_unique<DynamicPlugin>(plugin);
  return std::make_unique<BatchedPlugin>(plugin);
}

std::unique_ptr<Plugin> wrapPlugin(IPluginV3 *plugin) {
  if (!plugin) throw Failure("its creator or its clone gives no plugin");
  return std::make_unique<PluginV3>(plugin);
}

bool isVersion3(IPluginCreatorInterface const &creator) {
  return !std::strcmp(creator.getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE");
}

// Calls `work` with the creator as its own interface.
template <typename Work> static auto withCreator(IPluginCreatorInterface const &creator, Work work) {
  auto &changeable = const_cast<IPluginCreatorInterface &>(creator);
  return isVersion3(creator) ? work(static_cast<IPluginCreatorV3One &>(changeable))
                             : work(static_cast<IPluginCreator &>(changeable));
}

Identity identityOf(IPluginCreatorInterface const &creator) {
  return withCreator(creator, [](auto &own) {
    return Identity{orEmpty(own.getPluginName()), orEmpty(own.getPluginVersion()), ""};
  });
}

std::string ownNamespace(IPluginCreatorInterface const &creator) {
  return withCreator(creator, [](auto &own) { return orEmpty(own.getPluginNamespace()); });
}

std::vector<PluginField> declaredFields(IPluginCreatorInterface &creator) {
  PluginFieldCollection const *all = withCreator(creator, [](auto &own) { return own.getFieldNames(); });
  return all && all->fields && all->nbFields > 0 ? std::vector<PluginField>(all->fields, all->fields + all->nbFields)
                                                 : std::vector<PluginField>();
}

std::unique_ptr<Plugin> createPlugin(IPluginCreatorInterface &creator, Fields fields) {
  auto const kept = std::make_shared<std::pair<std::string, Fields>>(identityOf(creator).name, std::move(fields));
  char const *name = kept->first.c_str();
  PluginFieldCollection const *all = kept->second.collection();
  std::unique_ptr<Plugin> plugin =
      isVersion3(creator)
          ? wrapPlugin(static_cast<IPluginCreatorV3One &>(creator).createPlugin(name, all, TensorRTPhase::kBUILD))
          : wrapPlugin(static_cast<IPluginCreator &>(creator).createPlugin(name, all));
  plugin->origin = kept;
  return plugin;
}

std::unique_ptr<Plugin> deserializePlugin(IPluginCreatorInterface &creator, char const *bytes, size_t size) {
  std::unique_ptr<Plugin> plugin;
  if (isVersion3(creator)) {
    plugin = PluginV3::deserialize(static_cast<IPluginCreatorV3One &>(creator), bytes, size);
  } else {
    auto &own = static_cast<IPluginCreator &>(creator);
    auto const aligned = std::make_shared<std::vector<char>>(bytes, bytes + size);
    plugin = wrapPlugin(own.deserializePlugin(own.getPluginName(), aligned->data(), size));
    plugin->origin = aligned;
  }
  plugin->isConfigured = true;
  return plugin;
}

} // namespace ferrule_impl
} // namespace nvinfer1
