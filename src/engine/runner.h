#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "cache/store.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "core/function_ref.h"
#include "engine/cache_size.h"
#include "engine/request_limits.h"
#include "engine/setup.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "scheduler/scheduler.h"

namespace farspan {

// A model on its back end, with the bytes of its cache. It runs plans, and knows nothing of requests.
class Runner {
 public:
  // Given the index of a plan's chunk, a position in its sequence, and the logits there.
  using Reader = std::function<void(size_t, int64_t, std::span<const float>)>;

  // The options have been checked.
  Runner(const std::filesystem::path& folder, const EngineOptions& options);

  // One call at a time. `may_stop` is called between layers, and throws to abandon the step.
  void run(const Plan& plan, const Reader& read, const std::function<void()>& may_stop);
  // Sets up a plan's step as `run` does, and leaves the computing to `body`.
  void pass(const Plan& plan, FunctionRef<void(Pass&)> body, const std::function<void()>& may_stop = {});

  const Model& model() const { return *model_; }
  const ModelInfo& info() const { return info_; }
  const std::map<std::string, std::string>& kernels() const { return kernels_; }
  const SchedulerOptions& scheduler_options() const { return scheduler_options_; }
  const CacheLayout& layout() const { return layout_; }
  Store& store() { return store_; }
  // Null without kv_dir.
  DiskTier* disk() const { return disk_.get(); }
  RequestLimits limits() const {
    return {model_->spec(), info_.max_model_len, scheduler_options_.cache, layout_, disk_.get()};
  }

 private:
  void read_logits(const Plan& plan, const Tensor& state, const Reader& read,
                   const std::function<void()>& may_stop);

  Config config_;
  ModelInfo info_;
  Checkpoint checkpoint_;
  Resources resources_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Model> model_;
  std::map<std::string, std::string> kernels_;
  CacheLayout layout_;
  CacheSize size_;
  std::unique_ptr<DiskTier> disk_;
  SchedulerOptions scheduler_options_;
  Store store_;
  Ops ops_;
};

}  // namespace farspan
