// The plugin registry, and the built-in plugins in it.
#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "NvInferPlugin.h"
#include "plugin.h"

namespace nvinfer1 {
namespace ferrule_impl {

// ---- Built-in plugins. Each is an operator of the importer, so the object only carries its fields to a network. ----

class BuiltIn final : public IPluginV2DynamicExt {
public:
  // What marks one. A plugin may have been compiled without run-time types, so dynamic_cast cannot tell.
  static constexpr int32_t kMark = static_cast<int32_t>(PluginVersion::kV2_DYNAMICEXT) << 24;
  Fields fields;

  BuiltIn(json_t const *entry, Fields given) : fields(std::move(given)), mEntry(entry) {}
  int32_t getTensorRTVersion() const override { return kMark; }
  char const *getPluginType() const override { return textIn(mEntry, "name"); }
  char const *getPluginVersion() const override { return textIn(mEntry, "version"); }
  int32_t getNbOutputs() const override { return static_cast<int32_t>(integerIn(mEntry, "outputs")); }
  void setPluginNamespace(char const *space) override { mSpace = space ? space : ""; }
  char const *getPluginNamespace() const override { return mSpace.c_str(); }
  BuiltIn *clone() const override { return new BuiltIn(*this); }
  void destroy() override { delete this; }
  size_t getSerializationSize() const override { return fields.pack().size(); }
  void serialize(void *buffer) const override {
    std::vector<char> const bytes = fields.pack();
    std::copy(bytes.begin(), bytes.end(), static_cast<char *>(buffer));
  }

  // It does not run outside an engine.
  int32_t initialize() override { return 0; }
  void terminate() override {}
  DataType getOutputDataType(int32_t, DataType const *, int32_t) const override { return DataType::kFLOAT; }
  DimsExprs getOutputDimensions(int32_t, DimsExprs const *, int32_t, IExprBuilder &) override { return {-1, {}}; }
  bool supportsFormatCombination(int32_t, PluginTensorDesc const *, int32_t, int32_t) override { return false; }
  void configurePlugin(DynamicPluginTensorDesc const *, int32_t, DynamicPluginTensorDesc const *, int32_t) override {}
  size_t getWorkspaceSize(PluginTensorDesc const *, int32_t, PluginTensorDesc const *, int32_t) const override {
    return 0;
  }
  int32_t enqueue(PluginTensorDesc const *, PluginTensorDesc const *, void const *const *, void *const *, void *,
                  cudaStream_t) override {
    getPluginRegistry()->ferruleReporter().error(Failure(std::string(getPluginType()) + " runs only within an engine"));
    return 1;
  }

private:
  json_t const *mEntry;
  std::string mSpace;
};

std::optional<std::vector<ferrule_tensor>> builtInFields(IPluginV2 const &plugin) {
  if (plugin.getTensorRTVersion() != BuiltIn::kMark) return std::nullopt;
  return static_cast<BuiltIn const &>(plugin).fields.tensors();
}

class BuiltInCreator final : public IPluginCreator {
public:
  explicit BuiltInCreator(json_t const *entry) : mEntry(entry) {
    for (json_t const *field : listIn(entry, "fields"))
      mFields.emplace_back(
          textIn(field, "name"), nullptr,
          typeNamed(textIn(field, "type")) == FERRULE_INT32 ? PluginFieldType::kINT32 : PluginFieldType::kFLOAT32, 1);
    mCollection = {static_cast<int32_t>(mFields.size()), mFields.data()};
  }

  char const *getPluginName() const override { return textIn(mEntry, "name"); }
  char const *getPluginVersion() const override { return textIn(mEntry, "version"); }
  void setPluginNamespace(char const *) override {}
  char const *getPluginNamespace() const override { return ""; }
  PluginFieldCollection const *getFieldNames() override { return &mCollection; }

  // Programs often leave a number's length at 0, and may leave its type to the declaration.
  IPluginV2 *createPlugin(char const *, PluginFieldCollection const *given) override {
    return guarded<IPluginV2 *>(*getPluginRegistry(), nullptr, [&] {
      Fields fields;
      for (int32_t i = 0; given && i < given->nbFields; ++i) {
        PluginField field = given->fields[i];
        for (PluginField const &declared : mFields)
          if (!toFerrule(field.type) && std::string(declared.name) == required(field.name)) field.type = declared.type;
        if (field.data) fields.add(required(field.name), field.type, std::max(field.length, 1), field.data);
      }
      return new BuiltIn(mEntry, std::move(fields));
    });
  }

  IPluginV2 *deserializePlugin(char const *, void const *data, size_t length) override {
    return guarded<IPluginV2 *>(*getPluginRegistry(), nullptr, [&] {
      return new BuiltIn(mEntry, Fields::unpack(static_cast<char const *>(data), length));
    });
  }

private:
  json_t const *mEntry;
  std::vector<PluginField> mFields;
  PluginFieldCollection mCollection{};
};

// ---- The registry ----

class Registry final : public IPluginRegistry, public ILoggerFinder {
public:
  struct Entry {
    Identity identity;
    IPluginCreatorInterface *creator;
    bool isBuiltIn;
    void *library; // that listed it, or null
  };

  Registry() {
    succeeds(*this, [&] {
      mList = takeJson(created<char>(ferrule_plugin_list));
      for (json_t const *entry : listIn(mList.get(), nullptr))
        if (json_is_true(json_object_get(entry, "built_in"))) mBuiltIns.emplace_back(entry);
      addBuiltIns("");
    });
  }

  void addBuiltIns(char const *space) {
    for (BuiltInCreator &creator : mBuiltIns) add(creator, space, true, nullptr);
  }

  std::vector<Entry> entries() const {
    std::lock_guard const locked(mLock);
    return mEntries;
  }

  // The functions by which a library lists its creators, if it does not register them as it is loaded.
  void addLibrary(void *library) {
    if (auto *const setFinder = reinterpret_cast<void (*)(ILoggerFinder *)>(dlsym(library, "setLoggerFinder")))
      setFinder(this);
    addListed<IPluginCreatorInterface>(library, "getCreators");
    addListed<IPluginCreator>(library, "getPluginCreators");
  }

  ILogger *findLogger() override { return nvinfer1::getLogger(); }

  bool registerCreator(IPluginCreatorInterface &creator, char const *space) noexcept override {
    return guarded(*this, false, [&] { return add(creator, space, false, nullptr); });
  }

  bool deregisterCreator(IPluginCreatorInterface const &creator) noexcept override {
    return remove([&](Entry const &entry) { return entry.creator == &creator; });
  }

  IPluginCreatorInterface *getCreator(char const *name, char const *version, char const *space) noexcept override {
    return guarded<IPluginCreatorInterface *>(*this, nullptr, [&] {
      for (Entry const &entry : entries())
        if (entry.identity.name == required(name) && entry.identity.version == required(version) &&
            entry.identity.space == (space ? space : ""))
          return entry.creator;
      throw Failure(std::string("the registry has no plugin ") + required(name) + " of version " + required(version),
                    FERRULE_UNSUPPORTED);
    });
  }

  IPluginCreator *getPluginCreator(char const *name, char const *version, char const *space) noexcept override {
    IPluginCreatorInterface *const creator = getCreator(name, version, space);
    return creator && !isVersion3(*creator) ? static_cast<IPluginCreator *>(creator) : nullptr;
  }

  IPluginCreatorInterface *const *getAllCreators(int32_t *count) const noexcept override {
    return listed(mAllCreators, count, true);
  }
  IPluginCreator *const *getPluginCreatorList(int32_t *count) const noexcept override {
    return listed(mOlderCreators, count, false);
  }

  PluginLibraryHandle loadLibrary(char const *path) noexcept override {
    return guarded<void *>(*this, nullptr, [&] {
      void *const library = dlopen(required(path), RTLD_NOW | RTLD_LOCAL);
      if (!library) throw Failure(std::string("cannot load the plugin library ") + dlerror(), FERRULE_IO_ERROR);
      addLibrary(library);
      if (dlsym(library, "ferrule_plugin_at")) check(ferrule_plugin_load(path));
      return library;
    });
  }

  void deregisterLibrary(PluginLibraryHandle library) noexcept override {
    remove([&](Entry const &entry) { return library && entry.library == library; });
  }

  IPluginResource *acquirePluginResource(char const *key, IPluginResource *resource) noexcept override {
    return guarded<IPluginResource *>(*this, nullptr, [&] {
      std::lock_guard const locked(mLock);
      auto &[kept, users] = mResources[required(key)];
      if (!kept && resource) kept.reset(resource->clone());
      users += kept != nullptr;
      return kept.get();
    });
  }

  int32_t releasePluginResource(char const *key) noexcept override {
    return guarded(*this, -1, [&] {
      std::lock_guard const locked(mLock);
      auto &[kept, users] = mResources[required(key)];
      if (!kept) throw Failure("there is no plugin resource " + quoted(key));
      return --users ? 0 : std::exchange(kept, nullptr)->release();
    });
  }

private:
  // A program's own creator takes the place of a built-in one. A header that registers one may be included many times.
  bool add(IPluginCreatorInterface &creator, char const *space, bool isBuiltIn, void *library) {
    Entry entry{identityOf(creator), &creator, isBuiltIn, library};
    Identity &identity = entry.identity;
    identity.space = space ? space : "";
    std::lock_guard const locked(mLock);
    auto const same = std::find_if(mEntries.begin(), mEntries.end(), [&](Entry const &other) {
      return other.identity.name == identity.name && other.identity.version == identity.version &&
             other.identity.space == identity.space;
    });
    if (same != mEntries.end() && (isBuiltIn || !same->isBuiltIn)) return false;
    if (!isBuiltIn) bridgePlugin(identity.name);
    (same == mEntries.end() ? mEntries.emplace_back() : *same) = entry;
    return true;
  }

  template <typename Creator> void addListed(void *library, char const *function) {
    auto *const list = reinterpret_cast<Creator *const *(*)(int32_t &)>(dlsym(library, function));
    int32_t count = 0;
    Creator *const *const creators = list ? list(count) : nullptr;
    for (int32_t i = 0; creators && i < count; ++i)
      add(*creators[i], ownNamespace(*creators[i]).c_str(), false, library);
  }

  template <typename Test> bool remove(Test test) {
    std::lock_guard const locked(mLock);
    size_t const before = mEntries.size();
    mEntries.erase(std::remove_if(mEntries.begin(), mEntries.end(), test), mEntries.end());
    return mEntries.size() != before;
  }

  template <typename Creator>
  Creator *const *listed(std::vector<Creator *> &list, int32_t *count, bool withVersion3) const {
    std::lock_guard const locked(mLock);
    list.clear();
    for (Entry const &entry : mEntries)
      if (withVersion3 || !isVersion3(*entry.creator)) list.push_back(static_cast<Creator *>(entry.creator));
    if (count) *count = static_cast<int32_t>(list.size());
    return list.data();
  }

  mutable std::recursive_mutex mLock;
  Json mList;
  std::deque<BuiltInCreator> mBuiltIns;
  std::vector<Entry> mEntries;
  std::map<std::string, std::pair<std::unique_ptr<IPluginResource>, int>> mResources;
  mutable std::vector<IPluginCreatorInterface *> mAllCreators;
  mutable std::vector<IPluginCreator *> mOlderCreators;
};

// It is made on first use, since creators register while programs start, and is never destroyed.
static Registry &registry() {
  static auto *const one = new Registry;
  return *one;
}

std::vector<std::pair<Identity, IPluginCreatorInterface *>> creatorsNamed(std::string const &name) {
  std::vector<std::pair<Identity, IPluginCreatorInterface *>> found;
  for (Registry::Entry const &entry : registry().entries())
    if (!entry.isBuiltIn && entry.identity.name == name) found.emplace_back(entry.identity, entry.creator);
  return found;
}

// A plugin has its creator's own namespace, which need not be the one that the creator was registered in.
IPluginCreatorInterface *findCreator(Identity const &wanted) {
  IPluginCreatorInterface *best = nullptr;
  for (auto const &[identity, creator] : creatorsNamed(wanted.name)) {
    if (identity.version != wanted.version) continue;
    if (identity.space == wanted.space) return creator;
    if (ownNamespace(*creator) == wanted.space) best = creator;
  }
  return best;
}

} // namespace ferrule_impl

IPluginRegistry *getPluginRegistry() noexcept { return &ferrule_impl::registry(); }

} // namespace nvinfer1

bool initLibNvInferPlugins(void *logger, char const *pluginNamespace) {
  using namespace nvinfer1::ferrule_impl;
  if (logger) adoptLogger(registry(), *static_cast<nvinfer1::ILogger *>(logger));
  registry().ferruleReporter().logger = nullptr; // it reports to whichever logger is the latest
  return succeeds(registry(), [&] { registry().addBuiltIns(pluginNamespace); });
}

// ferrule_plugin_load finds this through a plugin library's dependencies.
extern "C" TENSORRTAPI void ferrule_tensorrt_register_library(void *library) {
  using namespace nvinfer1::ferrule_impl;
  succeeds(registry(), [&] { registry().addLibrary(library); });
}
