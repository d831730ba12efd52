// The functions of the ferrule_plugin that stands for each of TensorRT's plugins: see plugin.h.
#include <algorithm>
#include <cstring>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <random>

#include "plugin.h"

namespace nvinfer1::ferrule_impl {

// ---- Live plugins ----

struct Bridges {
  std::mutex lock;
  std::map<int64_t, LivePlugin *> live;
  std::map<std::string, ferrule_plugin> plugins;
};

// It is never destroyed, as Ferrule keeps the plugins for good.
static Bridges &bridges() {
  static auto *const all = new Bridges;
  return *all;
}

// A portable engine keeps its keys, which must then mean nothing to another process.
static int64_t newKey() {
  std::random_device source;
  return std::uniform_int_distribution<int64_t>()(source);
}

LivePlugin::LivePlugin(std::unique_ptr<Plugin> plugin) : key(newKey()), prototype(std::move(plugin)) {
  std::lock_guard const locked(bridges().lock);
  bridges().live[key] = this;
}

LivePlugin::~LivePlugin() {
  std::lock_guard const locked(bridges().lock);
  bridges().live.erase(key);
}

std::vector<char> LivePlugin::serialize() const {
  if (!operands) return {}; // nothing needs its outputs
  DeviceScope const scope;
  std::unique_ptr<Plugin> const plugin = prototype->clone();
  plugin->configure(*operands);
  return plugin->serialize();
}

// ---- From a node's attributes to its plugin ----

class Attributes {
public:
  Attributes(ferrule_plugin const &plugin, ferrule_tensor const *first, int32_t count)
      : mName(plugin.op_type), mFirst(first), mCount(count) {}

  LivePlugin *live() const {
    std::vector<int64_t> const key = integers(LIVE_ATTRIBUTE);
    std::lock_guard const locked(bridges().lock);
    auto const found = key.empty() ? bridges().live.end() : bridges().live.find(key[0]);
    return found == bridges().live.end() ? nullptr : found->second;
  }

  std::unique_ptr<Plugin> create() const {
    Identity const identity{mName, text("plugin_version", "1"), text("plugin_namespace", "")};
    IPluginCreatorInterface *const creator = findCreator(identity);
    if (!creator)
      throw Failure("the registry has no version " + identity.version + " of it in the namespace " +
                    quoted(identity.space));
    if (ferrule_tensor const *bytes = find(SERIALIZED_ATTRIBUTE))
      return deserializePlugin(*creator, static_cast<char const *>(bytes->data), static_cast<size_t>(countOf(*bytes)));
    return createPlugin(*creator, fields(declaredFields(*creator)));
  }

  bool isShapeInput(int32_t index) const {
    std::vector<int64_t> const indices = integers(SHAPE_INPUTS_ATTRIBUTE);
    return std::find(indices.begin(), indices.end(), index) != indices.end();
  }

private:
  static int64_t countOf(ferrule_tensor const &tensor) { return volume(tensor.rank, tensor.dims); }

  ferrule_tensor const *find(char const *name) const {
    auto const found = std::find_if(mFirst, mFirst + mCount,
                                    [&](auto const &tensor) { return name && !std::strcmp(tensor.name, name); });
    return found == mFirst + mCount ? nullptr : found;
  }

  std::string text(char const *name, char const *absent) const {
    ferrule_tensor const *tensor = find(name);
    if (!tensor || tensor->dtype != FERRULE_UINT8) return absent;
    return std::string(static_cast<char const *>(tensor->data), static_cast<size_t>(countOf(*tensor)));
  }

  template <typename To, typename From> static std::vector<To> elements(ferrule_tensor const &tensor) {
    std::vector<From> copy(static_cast<size_t>(countOf(tensor)));
    if (!copy.empty()) std::memcpy(copy.data(), tensor.data, copy.size() * sizeof(From));
    return {copy.begin(), copy.end()};
  }

  std::vector<int64_t> integers(char const *name) const {
    ferrule_tensor const *tensor = find(name);
    return tensor && tensor->dtype == FERRULE_INT64 ? elements<int64_t, int64_t>(*tensor) : std::vector<int64_t>();
  }

  // ONNX's integers take the type that the creator declares, or else int32.
  static void addField(Fields &all, ferrule_tensor const &tensor, PluginFieldType declared, bool isExact) {
    using Type = PluginFieldType;
    auto const length = static_cast<int32_t>(countOf(tensor));
    bool const converts = tensor.dtype == FERRULE_INT64 && !isExact && declared != Type::kINT64;
    if (converts && declared == Type::kFLOAT32)
      return all.add(tensor.name, declared, length, elements<float, int64_t>(tensor).data());
    if (converts) return all.add(tensor.name, Type::kINT32, length, elements<int32_t, int64_t>(tensor).data());
    if (tensor.dtype == FERRULE_FLOAT32 && !isExact && declared == Type::kFLOAT64)
      return all.add(tensor.name, declared, length, elements<double, float>(tensor).data());
    for (int number = 0; number <= static_cast<int>(Type::kFP8); ++number)
      if (toFerrule(static_cast<Type>(number)) == tensor.dtype)
        return all.add(tensor.name, static_cast<Type>(number), length, tensor.data);
    all.add(tensor.name, Type::kUNKNOWN, static_cast<int32_t>(length * ferrule_dtype_size(tensor.dtype)), tensor.data);
  }

  // From ONNX, a creator gets the attributes that it declares, in its own order, as in TensorRT.
  Fields fields(std::vector<PluginField> const &declared) const {
    Fields all;
    bool const isExact = find(EXACT_ATTRIBUTE);
    for (PluginField const &field : isExact ? std::vector<PluginField>() : declared)
      if (ferrule_tensor const *tensor = find(field.name)) addField(all, *tensor, field.type, false);
    for (ferrule_tensor const *tensor = mFirst; (isExact || declared.empty()) && tensor < mFirst + mCount; ++tensor) {
      std::string const name = tensor->name;
      if (name != "plugin_version" && name != "plugin_namespace" && name != EXACT_ATTRIBUTE &&
          name != SHAPE_INPUTS_ATTRIBUTE)
        addField(all, *tensor, PluginFieldType::kUNKNOWN, isExact);
    }
    return all;
  }

  char const *mName;
  ferrule_tensor const *mFirst;
  int32_t mCount;
};

// ---- Importing a node ----

class Expressions final : public IExprBuilder {
public:
  struct Expression final : IDimensionExpr {
    ferrule_extent handle = 0; // of a size tensor, its bound
    int64_t least = 0, greatest = 0;
    int32_t sizeOutput = -1;

    bool isConstant() const noexcept override { return least == greatest && !isSizeTensor(); }
    Extent getConstantValue() const noexcept override {
      return isConstant() ? static_cast<Extent>(least) : std::numeric_limits<Extent>::min();
    }
    bool isSizeTensor() const noexcept override { return sizeOutput >= 0; }
  };

  explicit Expressions(ferrule_plugin_node &node) : mNode(node) {}

  Expression *wrap(ferrule_extent handle) {
    Expression &made = mAll.emplace_back();
    made.handle = handle;
    mNode.bounds(&mNode, handle, &made.least, &made.greatest);
    return &made;
  }

  Expression const &unwrap(IDimensionExpr const *expression) const {
    if (!expression || mMixesSizeTensor)
      throw Failure(expression ? "arithmetic on a size tensor is not supported" : "it leaves an output's extent unset");
    return static_cast<Expression const &>(*expression);
  }

  IDimensionExpr const *constant(int64_t value) noexcept override { return wrap(mNode.constant(&mNode, value)); }

  IDimensionExpr const *operation(DimensionOperation op, IDimensionExpr const &first,
                                  IDimensionExpr const &second) noexcept override {
    static ferrule_extent_op const ops[] = {FERRULE_EXTENT_ADD,  FERRULE_EXTENT_MULTIPLY, FERRULE_EXTENT_MAX,
                                            FERRULE_EXTENT_MIN,  FERRULE_EXTENT_SUBTRACT, FERRULE_EXTENT_EQUAL,
                                            FERRULE_EXTENT_LESS, FERRULE_EXTENT_DIVIDE,   FERRULE_EXTENT_DIVIDE};
    mMixesSizeTensor |= first.isSizeTensor() || second.isSizeTensor();
    ferrule_extent a = static_cast<Expression const &>(first).handle;
    ferrule_extent const b = static_cast<Expression const &>(second).handle;
    if (op == DimensionOperation::kCEIL_DIV)
      a = mNode.combine(&mNode, FERRULE_EXTENT_ADD, a,
                        mNode.combine(&mNode, FERRULE_EXTENT_SUBTRACT, b, mNode.constant(&mNode, 1)));
    return wrap(mNode.combine(&mNode, ops[static_cast<size_t>(op) % std::size(ops)], a, b));
  }

  IDimensionExpr const *declareSizeTensor(int32_t output, IDimensionExpr const &,
                                          IDimensionExpr const &upper) noexcept override {
    Expression *size = wrap(static_cast<Expression const &>(upper).handle);
    size->sizeOutput = output;
    return size;
  }

private:
  ferrule_plugin_node &mNode;
  std::deque<Expression> mAll;
  bool mMixesSizeTensor = false;
};

class Import {
public:
  explicit Import(ferrule_plugin_node &node)
      : mNode(node), mAttributes(*node.plugin, node.attributes, node.attribute_count), mLive(mAttributes.live()),
        mPlugin(mLive ? mLive->prototype->clone() : mAttributes.create()), mExpressions(node) {}

  void run() {
    if (mPlugin->outputCount() != mNode.output_count)
      throw Failure("it has " + std::to_string(mPlugin->outputCount()) + " outputs, and the node " +
                    std::to_string(mNode.output_count));
    readInputs();
    writeOutputs();
    if (!negotiate(0))
      throw Failure("it supports no types in the linear format, which is the only one that it can have");
    for (size_t i = 0; i < mPositions.size(); ++i)
      mNode.convert(&mNode, mPositions[i], toFerrule(mOperands.all[i].desc.type));
    if (mLive) mLive->operands = mOperands;
    if (!mIsStatic) return; // it then gets its workspace when it runs
    mPlugin->configure(mOperands);
    mNode.set_workspace(&mNode, mNode.constant(&mNode, static_cast<int64_t>(mPlugin->workspace(mOperands))));
  }

private:
  // An extent without a real bound counts as its least.
  void addOperand(int32_t position, DataType type, DimsExprs const &shape) {
    constexpr int64_t kOpen = 1 << 30;
    if (shape.nbDims < 0 || shape.nbDims > Dims::MAX_DIMS) throw Failure("it gives an output no valid rank");
    Dims const none{shape.nbDims, {}};
    DynamicPluginTensorDesc operand{{none, type, TensorFormat::kLINEAR, 1}, none, none, none};
    for (int32_t axis = 0; axis < shape.nbDims; ++axis) {
      auto const &extent = mExpressions.unwrap(shape.d[axis]);
      int64_t const least = std::clamp<int64_t>(extent.least, 0, kOpen);
      operand.desc.dims.d[axis] = extent.isConstant() ? extent.getConstantValue() : -1;
      operand.min.d[axis] = static_cast<Extent>(least);
      operand.max.d[axis] = operand.opt.d[axis] =
          static_cast<Extent>(extent.greatest < kOpen ? extent.greatest : least);
      mIsStatic &= extent.least == extent.greatest;
    }
    mOperands.all.push_back(operand);
    mPositions.push_back(position);
  }

  DimsExprs elementsOf(int32_t index) {
    ferrule_plugin_shape const &input = mNode.inputs[index];
    int64_t const count = input.rank ? mExpressions.wrap(input.dims[0])->getConstantValue() : 1;
    if (input.rank > 1 || count < 0 || count > Dims::MAX_DIMS)
      throw Failure("a shape input must be a short vector of a constant length");
    DimsExprs shape{static_cast<int32_t>(count), {}};
    for (int32_t i = 0; i < shape.nbDims; ++i) shape.d[i] = mExpressions.wrap(mNode.element(&mNode, index, i));
    return shape;
  }

  void readInputs() {
    for (int32_t i = 0; i < mNode.input_count; ++i) {
      ferrule_plugin_shape const &input = mNode.inputs[i];
      if (mAttributes.isShapeInput(i)) {
        mShapeInputs.push_back(elementsOf(i));
        continue;
      }
      if (input.rank > Dims::MAX_DIMS) throw Failure("an input has more axes than Dims can hold");
      DimsExprs &shape = mInputs.emplace_back(DimsExprs{input.rank, {}});
      for (int32_t axis = 0; axis < input.rank; ++axis) shape.d[axis] = mExpressions.wrap(input.dims[axis]);
      addOperand(i, mPlugin->narrowed(input.dtype == FERRULE_FLOAT64 ? DataType::kFLOAT : fromFerrule(input.dtype)),
                 shape);
    }
    mOperands.inputCount = static_cast<int32_t>(mInputs.size());
  }

  std::vector<DataType> outputTypes() const {
    std::vector<DataType> types;
    for (int32_t i = 0; i < mOperands.inputCount; ++i) types.push_back(mOperands.all[i].desc.type);
    return mPlugin->outputTypes(types);
  }

  void writeOutputs() {
    std::vector<DataType> const types = outputTypes();
    std::vector<DimsExprs> const shapes = mPlugin->outputShapes(mInputs, mShapeInputs, mExpressions);
    for (int32_t i = 0; i < mNode.output_count; ++i) {
      addOperand(mNode.input_count + i, types[i], shapes[i]);
      ferrule_extent dims[Dims::MAX_DIMS];
      for (int32_t axis = 0; axis < shapes[i].nbDims; ++axis) {
        auto const &extent = mExpressions.unwrap(shapes[i].d[axis]);
        dims[axis] = extent.handle;
        if (extent.isSizeTensor()) mNode.set_size_output(&mNode, i, axis, extent.sizeOutput);
      }
      ferrule_plugin_shape const shape{toFerrule(types[i]), shapes[i].nbDims, dims};
      mNode.set_output(&mNode, i, &shape);
    }
  }

  // A tensor's own type comes first, and then those that it can be converted to.
  static std::vector<DataType> candidates(DataType own) {
    using Type = DataType;
    if (own == Type::kFLOAT) return {own, Type::kHALF};
    if (own == Type::kHALF || own == Type::kBF16) return {own, Type::kFLOAT};
    if (own == Type::kINT64 || own == Type::kBOOL) return {own, Type::kINT32};
    return own == Type::kINT32 ? std::vector<Type>{own, Type::kINT64} : std::vector<Type>{own};
  }

  bool negotiate(int32_t position) {
    constexpr int kMostTries = 10000;
    if (position == static_cast<int32_t>(mOperands.all.size())) return true;
    DataType &type = mOperands.all[position].desc.type;
    DataType const own = position < mOperands.inputCount ? type : outputTypes()[position - mOperands.inputCount];
    for (DataType candidate : candidates(own)) {
      type = candidate;
      if (++mTries < kMostTries && mPlugin->supports(position, mOperands) && negotiate(position + 1)) return true;
    }
    type = own;
    return false;
  }

  ferrule_plugin_node &mNode;
  Attributes const mAttributes;
  LivePlugin *const mLive;
  std::unique_ptr<Plugin> const mPlugin;
  Expressions mExpressions;
  std::vector<DimsExprs> mInputs, mShapeInputs;
  Operands mOperands;
  std::vector<int32_t> mPositions; // of the operands among the node's tensors
  bool mIsStatic = true;
  int mTries = 0;
};

// ---- Running a node ----

// One node in one context.
class Running {
public:
  explicit Running(ferrule_plugin_call const &call) {
    Attributes const attributes(*call.plugin, call.attributes, call.attribute_count);
    for (int32_t i = 0; i < call.input_count + call.output_count; ++i)
      if (i >= call.input_count || !attributes.isShapeInput(i)) mPositions.push_back(i);
    mOperands.all.resize(mPositions.size());
    mOperands.inputCount = static_cast<int32_t>(mPositions.size()) - call.output_count;
    mAddresses.resize(mPositions.size());
  }

  void enqueue(ferrule_plugin_call const &call, cudaStream_t stream) {
    bool changed = !mIsReady, grew = false;
    for (size_t i = 0; i < mPositions.size(); ++i) {
      int32_t const at = mPositions[i];
      ferrule_plugin_tensor const &tensor =
          at < call.input_count ? call.inputs[at] : call.outputs[at - call.input_count];
      Dims const dims = toDims(tensor.rank, tensor.dims);
      DynamicPluginTensorDesc &operand = mOperands.all[i];
      changed |= !std::equal(dims.d, dims.d + dims.nbDims, operand.desc.dims.d);
      operand.desc = {dims, fromFerrule(tensor.dtype), TensorFormat::kLINEAR, 1};
      operand.min = operand.opt = dims;
      operand.max.nbDims = dims.nbDims;
      for (int32_t axis = 0; axis < dims.nbDims; ++axis) {
        grew |= dims.d[axis] > operand.max.d[axis];
        operand.max.d[axis] = std::max(operand.max.d[axis], dims.d[axis]);
      }
      mAddresses[i] = tensor.data;
    }
    if (changed) prepare(call, grew);
    mPlugin->enqueue(mOperands, mAddresses.data(), mWorkspace ? mWorkspace.get() : call.workspace, stream);
  }

private:
  // A plugin that is made from its fields learns of no larger shapes than it has run at, so it is made again for those.
  void prepare(ferrule_plugin_call const &call, bool grew) {
    mIsReady = false;
    if (!mPlugin || (grew && !mPlugin->isConfigured)) {
      std::unique_ptr<Plugin> made = Attributes(*call.plugin, call.attributes, call.attribute_count).create();
      if (!made->isConfigured) made->configure(mOperands);
      made->start();
      mPlugin = std::move(made);
    }
    mPlugin->reshape(mOperands);
    size_t const bytes = mPlugin->workspace(mOperands);
    if (bytes > std::max(call.workspace_bytes, mWorkspaceBytes)) {
      mWorkspace.reset(created<void>(ferrule_device_allocate, bytes));
      mWorkspaceBytes = bytes;
    }
    mIsReady = true;
  }

  std::unique_ptr<Plugin> mPlugin;
  Operands mOperands;
  std::vector<int32_t> mPositions;
  std::vector<void *> mAddresses;
  DeviceMemory mWorkspace; // if the engine's is too small
  size_t mWorkspaceBytes = 0;
  bool mIsReady = false;
};

// The plugin has only its GPU code, so its reference copies the tensors there and back.
static void runFromHost(ferrule_plugin_call call) {
  DeviceScope const scope;
  std::vector<ferrule_plugin_tensor> tensors(call.inputs, call.inputs + call.input_count);
  tensors.insert(tensors.end(), call.outputs, call.outputs + call.output_count);
  ferrule_plugin_tensor const *const results = call.outputs;
  auto const bytesOf = [](ferrule_plugin_tensor const &t) {
    return static_cast<size_t>(volume(t.rank, t.dims)) * ferrule_dtype_size(t.dtype);
  };
  for (int32_t i = 0; i < call.output_count; ++i)
    if (bytesOf(results[i])) std::memset(results[i].data, 0, bytesOf(results[i])); // it may not write them all
  std::vector<DeviceMemory> memories;
  for (ferrule_plugin_tensor &tensor : tensors) {
    void *const copy = memories.emplace_back(created<void>(ferrule_device_allocate, bytesOf(tensor))).get();
    check(ferrule_device_copy(copy, FERRULE_ON_DEVICE, tensor.data, FERRULE_ON_HOST, bytesOf(tensor), nullptr));
    tensor.data = copy;
  }
  call.inputs = tensors.data();
  call.outputs = tensors.data() + call.input_count;
  call.workspace = nullptr;
  call.workspace_bytes = 0;
  Running running(call);
  running.enqueue(call, nullptr);
  for (int32_t i = 0; i < call.output_count; ++i)
    check(ferrule_device_copy(results[i].data, FERRULE_ON_HOST, call.outputs[i].data, FERRULE_ON_DEVICE,
                              bytesOf(results[i]), nullptr));
  check(ferrule_stream_wait(nullptr));
}

// ---- The ferrule_plugin ----

static char const *kept(std::string text) {
  thread_local std::string latest;
  return (latest = std::move(text)).c_str();
}

// No exception may pass through Ferrule's frames, and a plugin may throw anything.
template <typename Work> static char const *messageOf(Work work) noexcept {
  try {
    return work(), nullptr;
  } catch (std::exception const &failure) {
    return kept(failure.what());
  } catch (...) {
    return "it threw an exception";
  }
}

static char const *inferNode(ferrule_plugin_node *node) {
  return messageOf([&] { Import(*node).run(); });
}

static char const *enqueueNode(ferrule_plugin_call const *call, void *stream) {
  return messageOf([&] {
    if (!*call->state) *call->state = new Running(*call);
    static_cast<Running *>(*call->state)->enqueue(*call, static_cast<cudaStream_t>(stream));
  });
}

static char const *referenceOfNode(ferrule_plugin_call const *call) {
  return messageOf([&] { runFromHost(*call); });
}

static void releaseNode(void *state) { delete static_cast<Running *>(state); }

static char const *countOutputs(ferrule_plugin const *plugin, ferrule_tensor const *fields, int32_t fieldCount,
                                int32_t *count) {
  return messageOf([&] { *count = Attributes(*plugin, fields, fieldCount).create()->outputCount(); });
}

static char const *describeCreators(ferrule_plugin const *plugin) {
  Json const list(json_array(), json_decref);
  messageOf([&] {
    for (auto const &[identity, creator] : creatorsNamed(plugin->op_type)) {
      json_t *fields = json_array();
      for (PluginField const &field : declaredFields(*creator))
        json_array_append_new(
            fields, json_pack("{ss ss?}", "name", field.name, "type", ferrule_dtype_name(toFerrule(field.type))));
      json_array_append_new(list.get(),
                            json_pack("{ss ss ss sb sn so si}", "name", identity.name.c_str(), "version",
                                      identity.version.c_str(), "namespace", identity.space.c_str(), "built_in", 0,
                                      "outputs", "fields", fields, "interface", isVersion3(*creator) ? 3 : 2));
    }
  });
  return kept(textOf(list.get()));
}

// If the library for another release's headers has the name already, that one serves it.
void bridgePlugin(std::string const &name) {
  std::lock_guard const locked(bridges().lock);
  auto const [entry, isNew] = bridges().plugins.try_emplace(name);
  if (!isNew) return;
  entry->second = {sizeof(ferrule_plugin),
                   FERRULE_PLUGIN_INTERFACE,
                   1,
                   "*",
                   entry->first.c_str(),
                   FERRULE_PLUGIN_CALLER_MAY_CAPTURE | FERRULE_PLUGIN_UNCHECKED,
                   inferNode,
                   enqueueNode,
                   referenceOfNode,
                   releaseNode,
                   describeCreators,
                   countOutputs};
  ferrule_plugin_register(&entry->second);
}

} // namespace nvinfer1::ferrule_impl
