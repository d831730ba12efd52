// Refitters. A refit makes a new engine in the C API, which then takes the old one's place under its contexts.
#include <cstring>

#include "engine.h"

namespace nvinfer1 {
namespace ferrule_impl {

class Refitter final : public IRefitter {
public:
  explicit Refitter(ICudaEngine const &engine) : mLoaded(loadedOf(engine)), mDescription(mLoaded->description) {
    for (json_t *entry : listIn(mDescription.get(), "weights")) {
      Entry &weight = mEntries.emplace_back();
      weight.json = entry;
      for (json_t *extent : listIn(entry, "shape")) weight.dims.push_back(json_integer_value(extent));
      mByName[textIn(entry, "name")] = &weight;
    }
  }

  int32_t getAllWeights(int32_t room, char const **names) noexcept override {
    for (int32_t i = 0; names && i < std::min(room, count()); ++i) names[i] = textIn(mEntries[i].json, "name");
    return count();
  }

  Weights getWeightsPrototype(char const *name) const noexcept override {
    return guarded(*this, Weights{DataType::kFLOAT, nullptr, -1}, [&] { return prototype(find(name)); });
  }

  bool setNamedWeights(char const *name, Weights weights, TensorLocation location) noexcept override {
    return succeeds(*this, [&] { give(find(name), weights, location); });
  }

  bool unsetNamedWeights(char const *name) noexcept override {
    return guarded(*this, false, [&] { return std::exchange(find(name).given, {}).values != nullptr; });
  }

  Weights getNamedWeights(char const *name) const noexcept override {
    return guarded(*this, Weights{}, [&] { return find(name).given; });
  }

  TensorLocation getWeightsLocation(char const *name) const noexcept override {
    return guarded(*this, TensorLocation::kHOST, [&] { return find(name).location; });
  }

  int32_t getAll(int32_t room, char const **layerNames, WeightsRole *roles) noexcept override {
    for (int32_t i = 0; i < std::min(room, count()); ++i) {
      if (layerNames) layerNames[i] = layerOf(mEntries[i]);
      if (roles) roles[i] = roleOf(mEntries[i]);
    }
    return count();
  }

  bool setWeights(char const *layerName, WeightsRole role, Weights weights) noexcept override {
    return succeeds(*this, [&] {
      for (Entry &entry : mEntries)
        if (!std::strcmp(layerOf(entry), required(layerName)) && (role == roleOf(entry) || role == WeightsRole::kANY))
          return give(entry, weights, TensorLocation::kHOST);
      throw Failure("the engine has no layer " + quoted(required(layerName)) + " with weights of that role");
    });
  }

  bool refitCudaEngineAsync(cudaStream_t stream) noexcept override {
    return succeeds(*this, [&] {
      std::vector<ferrule_tensor> tensors;
      std::vector<std::vector<char>> copies;
      for (Entry const &entry : mEntries) {
        if (!entry.given.values) continue;
        ferrule_dtype const type = toFerrule(entry.given.type);
        void const *data = entry.given.values;
        auto const count = static_cast<size_t>(entry.given.count);
        bool const isPacked = type == FERRULE_INT4 || type == FERRULE_FLOAT4_E2M1;
        if (entry.location == TensorLocation::kDEVICE)
          data =
              copies.emplace_back(download(data, isPacked ? (count + 1) / 2 : count * ferrule_dtype_size(type), stream))
                  .data();
        if (isPacked) data = copies.emplace_back(unpacked(static_cast<uint8_t const *>(data), count)).data();
        tensors.push_back(
            {textIn(entry.json, "name"), type, static_cast<int32_t>(entry.dims.size()), entry.dims.data(), data});
      }
      OptionsHandle const options = optionsFor(*this);
      mLoaded->handle.reset(created<ferrule_engine>(ferrule_engine_refit, mLoaded->handle.get(), nullptr,
                                                    tensors.data(), static_cast<int32_t>(tensors.size()),
                                                    options.get()));
      ++mLoaded->refits;
      for (Entry &entry : mEntries) entry.given = {}; // the engine holds them now, so the program may free them
    });
  }

private:
  struct Entry {
    json_t const *json = nullptr;
    std::vector<int64_t> dims;
    Weights given{};
    TensorLocation location = TensorLocation::kHOST;
  };

  int32_t count() const { return static_cast<int32_t>(mEntries.size()); }

  Entry &find(char const *name) const {
    auto const found = mByName.find(required(name));
    if (found == mByName.end()) throw Failure("the engine has no weights named " + quoted(name));
    return *found->second;
  }

  static std::vector<char> unpacked(uint8_t const *pairs, size_t count) {
    std::vector<char> elements(count);
    for (size_t i = 0; i < count; ++i) elements[i] = static_cast<char>(pairs[i / 2] >> i % 2 * 4 & 15);
    return elements;
  }

  static Weights prototype(Entry const &entry) {
    return {fromFerrule(typeNamed(textIn(entry.json, "dtype"))), nullptr,
            volume(static_cast<int64_t>(entry.dims.size()), entry.dims.data())};
  }

  static void give(Entry &entry, Weights weights, TensorLocation location) {
    Weights const wanted = prototype(entry);
    if (weights.type != wanted.type || weights.count != wanted.count || (weights.count && !weights.values))
      throw Failure("weights " + quoted(textIn(entry.json, "name")) + " must be " + std::to_string(wanted.count) +
                    " of " + textIn(entry.json, "dtype"));
    entry.given = weights;
    entry.location = location;
  }

  // Weights that no layer has in a role count as a constant layer of their name.
  static char const *layerOf(Entry const &entry) {
    return textIn(entry.json, json_object_get(entry.json, "layer") ? "layer" : "name");
  }

  static WeightsRole roleOf(Entry const &entry) {
    static char const *const roles[] = {"kernel", "bias", "shift", "scale"};
    for (size_t i = 0; i < std::size(roles); ++i)
      if (!std::strcmp(textIn(entry.json, "role"), roles[i])) return static_cast<WeightsRole>(i);
    return WeightsRole::kCONSTANT;
  }

  std::shared_ptr<Loaded> const mLoaded;
  Json const mDescription;
  std::deque<Entry> mEntries;
  std::map<std::string, Entry *> mByName;
};

} // namespace ferrule_impl

IRefitter *createInferRefitter(ICudaEngine &engine, ILogger &logger) noexcept {
  if (!engine.isRefittable()) {
    logger.log(ILogger::Severity::kERROR, "the engine cannot be refitted: build it with BuilderFlag::kREFIT");
    return nullptr;
  }
  return ferrule_impl::createWithLogger<ferrule_impl::Refitter>(logger, engine);
}

} // namespace nvinfer1
