#include "config.h"

#include <set>
#include <sstream>

namespace nvinfer1::ferrule_impl {

// ---- Profiles ----

static void requireOrdered(Ranges const &ranges, char const *what, int64_t floor) {
  for (auto const &[name, points] : ranges) {
    auto const &[least, tuned, most] = points;
    bool ordered = least && tuned && most && least->size() == tuned->size() && least->size() == most->size();
    for (size_t i = 0; ordered && i < least->size(); ++i)
      ordered = floor <= (*least)[i] && (*least)[i] <= (*tuned)[i] && (*tuned)[i] <= (*most)[i];
    if (!ordered)
      throw Failure(std::string("the profile is not valid: the ") + what + " of " + quoted(name) +
                    " must be set for kMIN, kOPT and kMAX, have one length, and grow in that order");
  }
}

void Profile::require() const {
  requireOrdered(shapes, "dimensions", 0);
  requireOrdered(values, "values", INT64_MIN);
}

bool Profile::isValid() const noexcept {
  try {
    return require(), true;
  } catch (std::exception const &) {
    return false;
  }
}

static std::vector<int64_t> const *pointOf(Ranges const &ranges, char const *input, OptProfileSelector select) {
  auto const found = ranges.find(input ? input : "");
  auto const index = static_cast<size_t>(select);
  return found != ranges.end() && index < found->second.size() && found->second[index] ? &*found->second[index]
                                                                                       : nullptr;
}

// What is wrong is kept all the same, so that the profile is then not valid.
bool Profile::setDimensions(char const *input, OptProfileSelector select, Dims const &dims) noexcept {
  return succeeds(*this, [&] {
    bool const hasRank = dims.nbDims >= 0 && dims.nbDims <= Dims::MAX_DIMS;
    Extent const none = -1;
    store(shapes, input, select, hasRank ? dims.d : &none, hasRank ? dims.nbDims : 1);
    for (int64_t extent : *pointOf(shapes, input, select))
      if (extent < 0) throw Failure("the profile gives " + quoted(input) + " a negative extent");
  });
}

Dims Profile::getDimensions(char const *input, OptProfileSelector select) const noexcept {
  std::vector<int64_t> const *point = pointOf(shapes, input, select);
  return guarded(*this, kNoDims,
                 [&] { return point ? toDims(static_cast<int64_t>(point->size()), point->data()) : kNoDims; });
}

int32_t Profile::getNbShapeValues(char const *input) const noexcept {
  std::vector<int64_t> const *point = pointOf(values, input, OptProfileSelector::kOPT);
  return point ? static_cast<int32_t>(point->size()) : -1;
}

int32_t const *Profile::getShapeValues(char const *input, OptProfileSelector select) const noexcept {
  std::vector<int64_t> const *point = pointOf(values, input, select);
  return point ? (mNarrowValues[{input, select}] = {point->begin(), point->end()}).data() : nullptr;
}

int64_t const *Profile::getShapeValuesV2(char const *input, OptProfileSelector select) const noexcept {
  std::vector<int64_t> const *point = pointOf(values, input, select);
  return point ? point->data() : nullptr;
}

// ---- Timing caches, which are lines of text ----

bool TimingCache::combine(ITimingCache const &other, bool) noexcept {
  return succeeds(*this, [&] {
    std::istringstream all(*lines + *static_cast<TimingCache const &>(other).lines);
    std::set<std::string> seen;
    lines->clear();
    for (std::string line; std::getline(all, line);)
      if (seen.insert(line).second) *lines += line + '\n';
  });
}

// ---- Configs ----

void Config::reset() noexcept {
  forget();
  profiles.clear();
  calibrationProfile.reset();
  timings.reset();
  pluginLibraries.clear();
  deviceTypes.clear();
  firstRefusal.clear();
  mTimingCache = nullptr;
}

bool Config::refuse(char const *call) const noexcept {
  if (firstRefusal.empty()) firstRefusal = call;
  return Object::refuse(call);
}

static std::shared_ptr<Profile const> shared(IOptimizationProfile const *profile) {
  if (!profile) throw Failure("the profile is null");
  return static_cast<Profile const *>(profile)->shared_from_this();
}

int32_t Config::addOptimizationProfile(IOptimizationProfile const *profile) noexcept {
  return guarded(*this, -1, [&] {
    profiles.emplace_back(shared(profile))->require();
    return getNbOptimizationProfiles() - 1;
  });
}

bool Config::setCalibrationProfile(IOptimizationProfile const *profile) noexcept {
  return succeeds(*this, [&] { (calibrationProfile = shared(profile))->require(); });
}

ITimingCache *Config::createTimingCache(void const *bytes, size_t size) const noexcept {
  return guarded<ITimingCache *>(*this, nullptr, [&] {
    std::string const given = bytes ? std::string(static_cast<char const *>(bytes), size) : "";
    TimingCache *cache = madeBy(*this, new TimingCache);
    if (given.find('\0') == std::string::npos) *cache->lines = given;
    return cache;
  });
}

bool Config::setTimingCache(ITimingCache const &cache, bool) noexcept {
  mTimingCache = &cache;
  timings = static_cast<TimingCache const &>(cache).lines;
  return true;
}

void Config::setPluginsToSerialize(char const *const *paths, int32_t count) noexcept {
  pluginLibraries.clear();
  succeeds(*this, [&] {
    for (int32_t i = 0; i < count; ++i) pluginLibraries.emplace_back(required(paths ? paths[i] : nullptr));
  });
}

} // namespace nvinfer1::ferrule_impl
