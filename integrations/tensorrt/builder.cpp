// The builder: turns a config into Ferrule's options, and builds a network with them.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "config.h"
#include "engine.h"
#include "network.h"

namespace nvinfer1 {
namespace ferrule_impl {

// The C API keeps timings and calibration scales in files, where a program has them in memory.
class ScratchFolder {
public:
  ScratchFolder() : mPath((std::filesystem::temp_directory_path() / "ferrule-XXXXXX").string()) {
    if (!mkdtemp(mPath.data())) throw Failure("cannot make the folder " + mPath, FERRULE_IO_ERROR);
  }
  ScratchFolder(ScratchFolder const &) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(mPath, ignored);
  }

  // Returns the file's path. An empty one is not made.
  std::string write(char const *name, std::string const &content) const {
    std::string path = mPath + '/' + name;
    if (!content.empty() && !(std::ofstream(path, std::ios::binary) << content << std::flush))
      throw Failure("cannot write " + path, FERRULE_IO_ERROR);
    return path;
  }

  std::string read(char const *name) const {
    std::ostringstream content;
    content << std::ifstream(mPath + '/' + name, std::ios::binary).rdbuf();
    return content.str();
  }

private:
  std::string mPath;
};

// Tells a monitor where each of the build's phases starts and ends.
class Phases {
public:
  explicit Phases(IProgressMonitor *monitor) : mMonitor(monitor) {}
  Phases(Phases const &) = delete;
  ~Phases() { finish(); }

  static int report(void *phases, char const *phase, int64_t done, int64_t total) noexcept {
    auto *self = static_cast<Phases *>(phases);
    if (self->mCurrent != phase) {
      self->finish();
      self->mCurrent = phase;
      self->mMonitor->phaseStart(phase, nullptr, static_cast<int32_t>(total));
    }
    return done > 0 && !self->mMonitor->stepComplete(phase, static_cast<int32_t>(done - 1));
  }

private:
  void finish() {
    if (!mCurrent.empty()) mMonitor->phaseFinish(mCurrent.c_str());
  }

  IProgressMonitor *const mMonitor;
  std::string mCurrent;
};

// One build.
class Build {
public:
  Build(Object const &builder, INetworkDefinition const &network, IBuilderConfig const &config, int32_t maxBatch)
      : mReporter(builder.ferruleReporter()), mNetwork(const_cast<Network &>(static_cast<Network const &>(network))),
        mConfig(static_cast<Config const &>(config)), mOptions(optionsFor(builder)) {
    screen();
    for (std::string const &path : mConfig.pluginLibraries) check(ferrule_plugin_load(path.c_str()));
    mNetwork.set("max_batch", maxBatch);
    mNetwork.set("allows_tf32", has(BuilderFlag::kTF32));
    set("precision", precision());
    set("level", std::to_string(std::clamp(mConfig.getBuilderOptimizationLevel(), 0, 5)));
    set("portable", keepsModel() ? "true" : "false");
    if (has(BuilderFlag::kDISABLE_COMPILATION_CACHE)) set("cache", "off");
    setProfiles();
    mNetwork.prepare(mOptions.get());
  }

  void checkNetwork() const { check(ferrule_network_check(mNetwork.handle(), mOptions.get())); }

  ferrule_engine *run() {
    ScratchFolder const folder;
    std::shared_ptr<std::string> const timings = has(BuilderFlag::kDISABLE_TIMING_CACHE) ? nullptr : mConfig.timings;
    if (timings) set("timing_cache", folder.write("timings", *timings));
    IInt8Calibrator *const owedCache = calibrate(folder);
    Phases phases(mConfig.getProgressMonitor());
    if (mConfig.getProgressMonitor()) ferrule_options_set_progress(mOptions.get(), Phases::report, &phases);
    Owned<ferrule_engine, ferrule_engine_destroy> engine(
        created<ferrule_engine>(ferrule_network_build, mNetwork.handle(), mOptions.get()));
    if (timings) *timings = folder.read("timings");
    if (std::string const scales = folder.read("scales"); owedCache && !scales.empty())
      owedCache->writeCalibrationCache(scales.data(), scales.size());
    return engine.release();
  }

private:
  bool has(BuilderFlag flag) const { return mConfig.getFlag(flag); }
  void set(char const *name, std::string const &value) const {
    check(ferrule_options_set(mOptions.get(), name, value.c_str()));
  }
  void warn(std::string const &message) const { mReporter.log(ILogger::Severity::kWARNING, message); }

  static void refuseIf(bool asked, std::string const &what) {
    if (asked) throw Failure(what + " is not supported", FERRULE_UNSUPPORTED);
  }

  void screen() const {
    refuseIf(!mConfig.firstRefusal.empty(), mConfig.firstRefusal);
    refuseIf(has(BuilderFlag::kSAFETY_SCOPE), "kSAFETY_SCOPE");
    refuseIf(has(BuilderFlag::kERROR_ON_TIMING_CACHE_MISS), "kERROR_ON_TIMING_CACHE_MISS");
    refuseIf(has(BuilderFlag::kDISTRIBUTIVE_INDEPENDENCE), "kDISTRIBUTIVE_INDEPENDENCE");
    refuseIf(mConfig.getEngineCapability() != EngineCapability::kSTANDARD, "an EngineCapability other than kSTANDARD");
    refuseIf(mConfig.getRuntimePlatform() != RuntimePlatform::kSAME_AS_BUILD, "another RuntimePlatform");
    refuseIf(mConfig.getAlgorithmSelector(), "setAlgorithmSelector");
    bool wantsDla = mConfig.getDefaultDeviceType() == DeviceType::kDLA;
    for (auto const &[layer, type] : mConfig.deviceTypes) wantsDla |= type == DeviceType::kDLA;
    refuseIf(wantsDla && !has(BuilderFlag::kGPU_FALLBACK),
             "without kGPU_FALLBACK, which runs everything on the GPU, the DLA");
    if (wantsDla) warn("the DLA is not supported, so everything runs on the GPU");
    if (has(BuilderFlag::kSPARSE_WEIGHTS)) warn("kSPARSE_WEIGHTS has no effect");
    if (has(BuilderFlag::kSTRIP_PLAN))
      warn("kSTRIP_PLAN has no effect: the engine keeps its weights, and can be refitted");
    if (has(BuilderFlag::kWEIGHT_STREAMING)) warn("kWEIGHT_STREAMING has no effect");
    if (!mConfig.pluginLibraries.empty()) warn("plugin libraries are not stored in the engine: load them before it");
  }

  char const *precision() const {
    if (has(BuilderFlag::kINT8)) return "int8";
    if (has(BuilderFlag::kFP8)) return "fp8";
    if (has(BuilderFlag::kFP16)) return "fp16";
    return has(BuilderFlag::kBF16) ? "bf16" : has(BuilderFlag::kTF32) ? "tf32" : "fp32";
  }

  bool keepsModel() const {
    return mConfig.getHardwareCompatibilityLevel() == HardwareCompatibilityLevel::kAMPERE_PLUS ||
           has(BuilderFlag::kREFIT) || has(BuilderFlag::kREFIT_IDENTICAL) || has(BuilderFlag::kREFIT_INDIVIDUAL) ||
           has(BuilderFlag::kSTRIP_PLAN);
  }

  // ---- Profiles ----

  void setProfiles() const {
    Ranges unused;
    for (size_t number = 0; number < mConfig.profiles.size(); ++number) {
      Profile const &profile = *mConfig.profiles[number];
      profile.require();
      unused.insert(profile.values.begin(), profile.values.end());
      for (auto const &[name, points] : profile.shapes)
        if (!profile.values.count(name))
          check(ferrule_options_set_shape_range(mOptions.get(), static_cast<int32_t>(number), name.c_str(),
                                                static_cast<int32_t>(points[0]->size()), points[0]->data(),
                                                points[1]->data(), points[2]->data()));
    }
    for (int32_t i = 0; i < mNetwork.getNbInputs(); ++i)
      setShapeValues(*mNetwork.getInput(i), unused.erase(mNetwork.getInput(i)->getName()));
    if (!unused.empty())
      throw Failure("a profile gives values for " + quoted(unused.begin()->first) + ", which is not an input");
  }

  void setShapeValues(ITensor const &input, bool hasValues) const {
    std::vector<int64_t> numbers;
    for (size_t number = 0; hasValues && number < mConfig.profiles.size(); ++number) {
      auto const found = mConfig.profiles[number]->values.find(input.getName());
      if (found == mConfig.profiles[number]->values.end())
        throw Failure("profile " + std::to_string(number) + " gives no values for shape tensor " +
                      quoted(input.getName()));
      for (auto const &point : found->second) numbers.insert(numbers.end(), point->begin(), point->end());
    }
    ferrule_attribute const attribute{"shape_values", hasValues ? FERRULE_INTEGERS : FERRULE_UNSET,
                                      static_cast<int64_t>(numbers.size()), numbers.data()};
    check(ferrule_value_set(Network::valueOf(input), &attribute));
  }

  // ---- Calibration ----

  ferrule_shape batchShape(ITensor const &input, IInt8Calibrator const &calibrator) const {
    Profile const *profile = mConfig.calibrationProfile ? mConfig.calibrationProfile.get()
                             : mConfig.profiles.empty() ? nullptr
                                                        : mConfig.profiles[0].get();
    Dims const tuned = profile ? profile->getDimensions(input.getName(), OptProfileSelector::kOPT) : kNoDims;
    ferrule_shape shape = toFerrule(tuned.nbDims >= 0 ? tuned : input.getDimensions());
    if (mNetwork.hasImplicitBatchDimension()) {
      std::copy_backward(shape.dims, shape.dims + shape.rank, shape.dims + shape.rank + 1);
      shape.dims[0] = calibrator.getBatchSize();
      ++shape.rank;
    }
    if (volume(shape.rank, shape.dims) < 0)
      throw Failure("calibration needs a profile that gives the shape of input " + quoted(input.getName()));
    return shape;
  }

  void addBatches(IInt8Calibrator &calibrator) const {
    auto const count = static_cast<size_t>(mNetwork.getNbInputs());
    std::vector<ferrule_shape> shapes(count);
    std::vector<ferrule_tensor> tensors(count);
    std::vector<char const *> names(count);
    for (size_t i = 0; i < count; ++i) {
      ITensor const &input = *mNetwork.getInput(static_cast<int32_t>(i));
      shapes[i] = batchShape(input, calibrator);
      tensors[i] = {names[i] = input.getName(), toFerrule(input.getType()), shapes[i].rank, shapes[i].dims, nullptr};
    }
    int batches = 0;
    for (std::vector<void *> addresses(count);
         calibrator.getBatch(addresses.data(), names.data(), static_cast<int32_t>(count)); ++batches) {
      std::vector<std::vector<char>> copies(count);
      for (size_t i = 0; i < count; ++i) {
        if (!addresses[i]) throw Failure("the calibrator gave no address for input " + quoted(names[i]));
        copies[i] = download(addresses[i],
                             volume(shapes[i].rank, shapes[i].dims) * ferrule_dtype_size(tensors[i].dtype), nullptr);
        tensors[i].data = copies[i].data();
      }
      check(ferrule_options_add_sample(mOptions.get(), tensors.data(), static_cast<int32_t>(count)));
    }
    if (!batches) throw Failure("the calibrator gave neither a cache nor a batch");
  }

  // Returns the calibrator, if it is owed the cache that the build will write.
  IInt8Calibrator *calibrate(ScratchFolder const &folder) const {
    IInt8Calibrator *const calibrator = mConfig.getInt8Calibrator();
    if (!calibrator || !has(BuilderFlag::kINT8)) return nullptr;
    size_t length = 0;
    auto const *known = static_cast<char const *>(calibrator->readCalibrationCache(length));
    set("calibration_cache", folder.write("scales", known ? std::string(known, length) : ""));
    if (known && length) return nullptr;
    CalibrationAlgoType const algorithm = calibrator->getAlgorithm();
    bool const isLegacy = algorithm == CalibrationAlgoType::kLEGACY_CALIBRATION;
    if (isLegacy) warn("a legacy calibrator's quantile and cutoff are not used: it calibrates by Ferrule's percentile");
    set("calibration", isLegacy                                                ? "percentile"
                       : algorithm == CalibrationAlgoType::kMINMAX_CALIBRATION ? "min-max"
                                                                               : "entropy");
    addBatches(*calibrator);
    return calibrator;
  }

  Reporter const &mReporter;
  Network &mNetwork;
  Config const &mConfig;
  OptionsHandle const mOptions;
};

class Builder final : public IBuilder {
public:
  INetworkDefinition *createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept override {
    return guarded<INetworkDefinition *>(*this, nullptr,
                                         [&] { return madeBy(*this, new Network(*this, flags, mMaxBatch)); });
  }

  IBuilderConfig *createBuilderConfig() noexcept override {
    return guarded<IBuilderConfig *>(*this, nullptr, [&] { return madeBy(*this, new Config); });
  }

  IOptimizationProfile *createOptimizationProfile() noexcept override {
    return guarded<IOptimizationProfile *>(
        *this, nullptr, [&] { return madeBy(*this, mProfiles.emplace_back(std::make_shared<Profile>()).get()); });
  }

  void setMaxBatchSize(int32_t size) noexcept override { *mMaxBatch = std::max(size, 0); }
  int32_t getMaxBatchSize() const noexcept override { return std::max(*mMaxBatch, 1); }

  bool isNetworkSupported(INetworkDefinition const &network, IBuilderConfig const &config) const noexcept override {
    return succeeds(*this, [&] { Build(*this, network, config, *mMaxBatch).checkNetwork(); });
  }

  ICudaEngine *buildEngineWithConfig(INetworkDefinition &network, IBuilderConfig &config) noexcept override {
    return guarded<ICudaEngine *>(*this, nullptr, [&] {
      return createEngine(*this, Build(*this, network, config, *mMaxBatch).run(), getGpuAllocator());
    });
  }

  IHostMemory *buildSerializedNetwork(INetworkDefinition &network, IBuilderConfig &config) noexcept override {
    std::unique_ptr<ICudaEngine> const engine(buildEngineWithConfig(network, config));
    return engine ? engine->serialize() : nullptr;
  }

  bool buildSerializedNetworkToStream(INetworkDefinition &network, IBuilderConfig &config,
                                      IStreamWriter &writer) noexcept override {
    std::unique_ptr<IHostMemory> const plan(buildSerializedNetwork(network, config));
    return plan && succeeds(*this, [&] {
             auto const size = static_cast<int64_t>(plan->size());
             if (writer.write(plan->data(), size) != size)
               throw Failure("the stream did not take the whole engine", FERRULE_IO_ERROR);
           });
  }

private:
  std::shared_ptr<int32_t> const mMaxBatch = std::make_shared<int32_t>(0); // 0 until it is set
  std::vector<std::shared_ptr<Profile>> mProfiles;
};

} // namespace ferrule_impl

IBuilder *createInferBuilder(ILogger &logger) noexcept {
  return ferrule_impl::createWithLogger<ferrule_impl::Builder>(logger);
}

} // namespace nvinfer1
