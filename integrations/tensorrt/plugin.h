// TensorRT's plugins as Ferrule's. Each name in the registry is a ferrule_plugin of the domain "*" (bridge.cpp), so any
// user of the C API in the process can build and run with it. A node's attributes say how to make its plugin:
//  - plugin_version and plugin_namespace choose the creator;
//  - a plugin that a program added to a network is found by LIVE_ATTRIBUTE while that network lasts, and is otherwise
//    made from SERIALIZED_ATTRIBUTE;
//  - any other is made from the attributes as its fields.
#pragma once

#include <optional>

#include "common.h"
#include "ferrule_plugin.h"

#define LIVE_ATTRIBUTE "ferrule.live"
#define SERIALIZED_ATTRIBUTE "ferrule.serialized"
// Present if the fields have the plugin's own types and order, where ONNX's have only int64, float32 and text.
#define EXACT_ATTRIBUTE "ferrule.exact"
#define SHAPE_INPUTS_ATTRIBUTE "tensorrt_plugin_shape_input_indices"

namespace nvinfer1::ferrule_impl {

struct Identity {
  std::string name, version, space;
};

// A plugin's inputs and then its outputs.
struct Operands {
  std::vector<DynamicPluginTensorDesc> all;
  int32_t inputCount = 0;

  int32_t outputCount() const { return static_cast<int32_t>(all.size()) - inputCount; }
  DynamicPluginTensorDesc const *outputs() const { return all.data() + inputCount; }
};

// Fields that own their memory.
class Fields {
public:
  void add(std::string name, PluginFieldType type, int32_t length, void const *data);
  PluginFieldCollection const *collection();
  std::vector<char> pack() const;
  static Fields unpack(char const *bytes, size_t size);
  std::vector<ferrule_tensor> tensors() const;

private:
  struct Field {
    std::string name;
    PluginFieldType type;
    int64_t length;
    std::vector<char> data; // with a zero after it
  };
  std::vector<Field> mFields;
  std::vector<PluginField> mViews;
  PluginFieldCollection mCollection{};
};

// Bytes of an element, counting packed ones as a byte for two. The C API's type is 0 for one that it lacks.
size_t fieldBytes(PluginFieldType type, int64_t length);
ferrule_dtype toFerrule(PluginFieldType type);

// One object of any of TensorRT's plugin interfaces.
class Plugin {
public:
  std::shared_ptr<void> origin; // the fields or the bytes that it was made from, which it may point into
  bool isConfigured = false;    // before it was serialised

  virtual ~Plugin() = default;
  virtual Identity identity() const = 0;
  virtual int32_t outputCount() const = 0;
  virtual std::unique_ptr<Plugin> clone() const = 0;
  // The type that it gets in place of one that its interface does not have.
  virtual DataType narrowed(DataType type) const { return type; }
  virtual std::vector<DataType> outputTypes(std::vector<DataType> const &inputs) const = 0;
  virtual std::vector<DimsExprs> outputShapes(std::vector<DimsExprs> const &inputs,
                                              std::vector<DimsExprs> const &shapeInputs, IExprBuilder &builder) = 0;
  virtual bool supports(int32_t position, Operands const &operands) = 0;
  virtual void configure(Operands const &operands) = 0;
  virtual size_t workspace(Operands const &operands) const = 0;
  virtual std::vector<char> serialize() = 0;
  // Readies it to run; tells it the shapes of the next runs; and runs it.
  virtual void start() = 0;
  virtual void reshape(Operands const &operands) = 0;
  virtual void enqueue(Operands const &operands, void *const *addresses, void *workspace, cudaStream_t stream) = 0;
};

inline void destroyPlugin(IPluginV2 *plugin) { plugin->destroy(); }

// ---- plugin.cpp ----

// These take the object, and fail on null.
std::unique_ptr<Plugin> wrapPlugin(IPluginV2 *plugin);
std::unique_ptr<Plugin> wrapPlugin(IPluginV3 *plugin);
std::unique_ptr<Plugin> createPlugin(IPluginCreatorInterface &creator, Fields fields);
std::unique_ptr<Plugin> deserializePlugin(IPluginCreatorInterface &creator, char const *bytes, size_t size);

bool isVersion3(IPluginCreatorInterface const &creator);
Identity identityOf(IPluginCreatorInterface const &creator);
std::string ownNamespace(IPluginCreatorInterface const &creator);
std::vector<PluginField> declaredFields(IPluginCreatorInterface &creator);

// ---- bridge.cpp ----

// Makes the name an operator. Doing so again changes nothing.
void bridgePlugin(std::string const &name);

// A plugin of a network, which imports can find for as long as this lasts.
class LivePlugin {
public:
  int64_t const key;
  std::unique_ptr<Plugin> const prototype;
  std::optional<Operands> operands; // as the latest import saw them

  explicit LivePlugin(std::unique_ptr<Plugin> plugin);
  LivePlugin(LivePlugin const &) = delete;
  ~LivePlugin();
  std::vector<char> serialize() const;
};

// ---- registry.cpp ----

// These leave out the built-in plugins. The first gives null if there is none.
IPluginCreatorInterface *findCreator(Identity const &identity);
std::vector<std::pair<Identity, IPluginCreatorInterface *>> creatorsNamed(std::string const &name);
// Nothing unless the plugin is a built-in one. They point into it.
std::optional<std::vector<ferrule_tensor>> builtInFields(IPluginV2 const &plugin);

} // namespace nvinfer1::ferrule_impl
