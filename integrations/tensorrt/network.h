// Network definitions, as the builder and the parser see them.
#pragma once

#include <deque>
#include <map>

#include "plugin.h"

namespace nvinfer1::ferrule_impl {

class Network final : public INetworkDefinition {
public:
  Network(IBuilder &builder, NetworkDefinitionCreationFlags flags, std::shared_ptr<int32_t> maxBatch);

  ferrule_network *handle() const { return mHandle.get(); }
  void set(char const *name, int64_t value) const;
  // Fails if any call on the network has. Serialises its plugins, configured for the options' shapes.
  void prepare(ferrule_options const *options);

  void setName(char const *name) noexcept override;
  char const *getName() const noexcept override;
  IBuilder &getBuilder() const noexcept override { return mBuilder; }
  bool hasImplicitBatchDimension() const noexcept override;
  NetworkDefinitionCreationFlags getFlags() const noexcept override { return mFlags; }
  int32_t getNbLayers() const noexcept override { return ferrule_network_layer_count(handle()); }
  int32_t getNbInputs() const noexcept override { return ferrule_network_value_count(handle(), FERRULE_INPUT); }
  int32_t getNbOutputs() const noexcept override { return ferrule_network_value_count(handle(), FERRULE_OUTPUT); }
  ILayer *getLayer(int32_t index) const noexcept override;
  ITensor *getInput(int32_t index) const noexcept override {
    return tensorFor(ferrule_network_value(handle(), FERRULE_INPUT, index));
  }
  ITensor *getOutput(int32_t index) const noexcept override {
    return tensorFor(ferrule_network_value(handle(), FERRULE_OUTPUT, index));
  }
  ITensor *addInput(char const *name, DataType type, Dims const &dimensions) noexcept override;
  void removeTensor(ITensor &tensor) noexcept override;
  void markOutput(ITensor &tensor) noexcept override;
  void unmarkOutput(ITensor &tensor) noexcept override;
  bool setWeightsName(Weights weights, char const *name) noexcept override;
  ILoop *addLoop() noexcept override { return addBlock<ILoop>(); }
  IIfConditional *addIfConditional() noexcept override { return addBlock<IIfConditional>(); }
  IPluginV2Layer *addPluginV2(ITensor *const *inputs, int32_t count, IPluginV2 &plugin) noexcept override;
  IPluginV3Layer *addPluginV3(ITensor *const *inputs, int32_t count, ITensor *const *shapeInputs, int32_t shapeCount,
                              IPluginV3 &plugin) noexcept override;
  ILayer *addLayer(LayerType type, ITensor *const *inputs, int32_t count, Givens attributes) noexcept override;
  ILayer *addBoundary(Block &block, LayerType type, Tensors inputs, Givens attributes) noexcept;
  bool refuse(char const *call) const noexcept override;

  // For tensors and layers.
  ITensor *tensorFor(ferrule_value *value) const noexcept;
  static ferrule_value *valueOf(ITensor const &tensor) { return static_cast<ferrule_value *>(tensor.mValue); }

  // A change that fails is reported now, and again by the build, since the network is not what the program meant.
  template <typename Work> bool changes(Work work) const noexcept {
    return succeeds(*this, [&] {
      try {
        work();
      } catch (std::exception const &failure) {
        if (mFirstFailure.empty()) mFirstFailure = failure.what();
        throw;
      }
    });
  }

private:
  template <typename Kind> Kind *addBlock() {
    auto *block = new Kind;
    block->mNetwork = this;
    block->mNumber = static_cast<int64_t>(mBlocks.size());
    mBlocks.emplace_back(block);
    return block;
  }
  ILayer *adopt(ferrule_layer *handle, LayerType type, void *companion = nullptr) const;
  ferrule_layer *addLivePlugin(std::vector<ferrule_value *> const &inputs, int32_t shapeCount,
                               std::unique_ptr<Plugin> plugin);

  NetworkHandle const mHandle;
  IBuilder &mBuilder;
  NetworkDefinitionCreationFlags const mFlags;
  std::shared_ptr<int32_t> const mMaxBatch; // the builder's
  mutable std::string mFirstFailure;
  mutable std::map<ferrule_layer *, std::shared_ptr<ILayer>> mLayers;
  mutable std::map<ferrule_value *, ITensor> mTensors;
  mutable std::deque<Owned<IPluginV2, destroyPlugin>> mBuiltIns;
  std::vector<std::unique_ptr<Block>> mBlocks;
  std::vector<std::pair<ferrule_layer *, std::unique_ptr<LivePlugin>>> mPlugins;
};

} // namespace nvinfer1::ferrule_impl
