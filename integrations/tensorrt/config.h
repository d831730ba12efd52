// What a program can ask of a build.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "common.h"

namespace nvinfer1::ferrule_impl {

// For each input, its least, tuned and greatest extents or values.
using Points = std::array<std::optional<std::vector<int64_t>>, 3>;
using Ranges = std::map<std::string, Points>;

class Profile final : public IOptimizationProfile, public std::enable_shared_from_this<Profile> {
public:
  Ranges shapes, values;

  // Fails unless each input has all three points, in order.
  void require() const;

  bool setDimensions(char const *input, OptProfileSelector select, Dims const &dims) noexcept override;
  Dims getDimensions(char const *input, OptProfileSelector select) const noexcept override;
  bool setShapeValues(char const *input, OptProfileSelector select, int32_t const *numbers,
                      int32_t count) noexcept override {
    return succeeds(*this, [&] { store(values, input, select, numbers, count); });
  }
  bool setShapeValuesV2(char const *input, OptProfileSelector select, int64_t const *numbers,
                        int32_t count) noexcept override {
    return succeeds(*this, [&] { store(values, input, select, numbers, count); });
  }
  int32_t getNbShapeValues(char const *input) const noexcept override;
  int32_t const *getShapeValues(char const *input, OptProfileSelector select) const noexcept override;
  int64_t const *getShapeValuesV2(char const *input, OptProfileSelector select) const noexcept override;
  bool isValid() const noexcept override;

private:
  template <typename T>
  void store(Ranges &ranges, char const *input, OptProfileSelector select, T const *numbers, int32_t count) {
    if (count < 0 || (count && !numbers))
      throw Failure("the profile is given no valid numbers for " + quoted(required(input)));
    ranges[required(input)].at(static_cast<size_t>(select)).emplace(numbers, numbers + count);
  }

  mutable std::map<std::pair<std::string, OptProfileSelector>, std::vector<int32_t>> mNarrowValues;
};

class TimingCache final : public ITimingCache {
public:
  std::shared_ptr<std::string> const lines = std::make_shared<std::string>(); // which a config may outlive this with

  IHostMemory *serialize() const noexcept override {
    return guarded<IHostMemory *>(*this, nullptr, [&] { return new HostMemory(*lines); });
  }
  bool combine(ITimingCache const &other, bool ignoreMismatch) noexcept override;
  bool reset() noexcept override { return lines->clear(), true; }
};

class Config final : public IBuilderConfig {
public:
  std::vector<std::shared_ptr<Profile const>> profiles;
  std::shared_ptr<Profile const> calibrationProfile;
  std::shared_ptr<std::string> timings; // may be null
  std::vector<std::string> pluginLibraries;
  std::map<ILayer const *, DeviceType> deviceTypes;
  mutable std::string firstRefusal;

  void reset() noexcept override;
  int32_t addOptimizationProfile(IOptimizationProfile const *profile) noexcept override;
  int32_t getNbOptimizationProfiles() const noexcept override { return static_cast<int32_t>(profiles.size()); }
  bool setCalibrationProfile(IOptimizationProfile const *profile) noexcept override;
  IOptimizationProfile const *getCalibrationProfile() const noexcept override { return calibrationProfile.get(); }
  ITimingCache *createTimingCache(void const *bytes, size_t size) const noexcept override;
  bool setTimingCache(ITimingCache const &cache, bool ignoreMismatch) noexcept override;
  ITimingCache const *getTimingCache() const noexcept override { return mTimingCache; }
  void setPluginsToSerialize(char const *const *paths, int32_t count) noexcept override;
  char const *getPluginToSerialize(int32_t index) const noexcept override {
    return index >= 0 && index < getNbPluginsToSerialize() ? pluginLibraries[index].c_str() : nullptr;
  }
  int32_t getNbPluginsToSerialize() const noexcept override { return static_cast<int32_t>(pluginLibraries.size()); }
  void setDeviceType(ILayer const *layer, DeviceType type) noexcept override { deviceTypes[layer] = type; }
  void resetDeviceType(ILayer const *layer) noexcept override { deviceTypes.erase(layer); }
  bool isDeviceTypeSet(ILayer const *layer) const noexcept override { return deviceTypes.count(layer); }
  DeviceType getDeviceType(ILayer const *layer) const noexcept override {
    return isDeviceTypeSet(layer) ? deviceTypes.find(layer)->second : getDefaultDeviceType();
  }

private:
  bool refuse(char const *call) const noexcept override;
  ITimingCache const *mTimingCache = nullptr;
};

} // namespace nvinfer1::ferrule_impl
