#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/disk/outdated.h"
#include "cache/page_store.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "core/function_ref.h"
#include "engine/decode_graphs.h"
#include "engine/hooks/step_taps.h"
#include "engine/hooks/watch.h"
#include "engine/request_limits.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "plan/cache_size.h"
#include "plan/setup.h"
#include "platform/descriptors.h"
#include "scheduler/scheduler.h"

namespace farspan {

// How a model is run when it is not to answer requests.
struct ModelSlice {
  LayerRange layer_range{};  // without the head, readers get no logits
  int64_t start_position = 0;
  bool refreshes_cache = false;
  int64_t overrun_tokens = 0;  // a completion may run so far past max_model_len, as nano-vllm's do
};

struct DiskReport {
  DiskCounters counters{};
  int64_t folder_bytes = 0;
};

// A model on its back end, or one rank's share of it, with the bytes of its cache. It runs plans, and knows
// nothing of requests.
class Runner {
 public:
  // Given the index of a plan's chunk, a position in its sequence, and the logits there.
  using Reader = std::function<void(size_t, int64_t, std::span<const float>)>;

  // The options have been checked. The ranks of a team make their runners together, and then the same calls.
  // `system_root` holds proc/ and sys/.
  Runner(const std::filesystem::path& folder, const EngineOptions& options,
         const ModelSlice& model_slice = {}, ProcessGroup& process_group = ProcessGroup::alone(),
         const std::filesystem::path& system_root = "/");
  virtual ~Runner() = default;

  // One call at a time. `may_stop` is called between layers, and throws to abandon the step. Only rank 0
  // reads. Returns whether a hook patched a layer.
  virtual bool run(const StepPlan& plan, const Reader& read, const std::function<void()>& may_stop,
                   const Watch& watch);
  // Sets up a plan's step as `run` does, and leaves the computing to `body`.
  void pass(const StepPlan& plan, FunctionRef<void(Pass&)> body);
  // Between steps. Starts to write the pages that are due, or with `all` returns when all are written.
  virtual void write_pages(bool all);
  // For a runner that refreshes its cache, while no request runs. Removes the entries that the previous
  // prefix has replaced, and gives the next. The counts are of all ranks.
  RefreshState advance_refresh();

  // Any thread may call these two.
  virtual DiskReport disk_report() const;
  virtual std::vector<std::string> take_warnings();

  bool speculates() const { return speculates_; }
  const Model& model() const { return *model_; }
  const ModelInfo& info() const { return info_; }
  // The coarsest rounding of the weights and the KV cache, as a trace names it.
  const std::string& precision() const { return precision_; }
  const std::map<std::string, std::string>& kernels() const { return kernels_; }
  const SchedulerOptions& scheduler_options() const { return scheduler_options_; }
  const CacheLayout& layout() const { return layout_; }
  PageStore& store() { return *store_; }
  // Null on the CPU.
  Device* device() const { return ops_.device(); }
  // Null without kv_dir.
  DiskTier* disk() const { return disk_.get(); }
  RequestLimits limits() const {
    return {model_->spec(), info_.max_model_len, overrun_tokens_,       scheduler_options_.cache,
            layout_,        disk_.get(),         store_->is_on_device()};
  }

 protected:
  ProcessGroup& process_group() const { return process_group_; }
  // For the page manager to call in place of the store's own.
  void use_tiers(LowerTiers& tiers) { scheduler_options_.cache.tiers = &tiers; }
  // Of a prefix that has been computed, or of none. The ranks of a team call it together.
  virtual RefreshState retire_outdated(const std::vector<int32_t>& tokens);

 private:
  std::unique_ptr<Model> load(const EngineOptions& options) const;
  ModelSpec describe() const;
  std::unique_ptr<DiskTier> open_disk(const EngineOptions& options) const;
  void pass(const StepPlan& plan, const AttentionObserver& observer, FunctionRef<void(Pass&)> body);
  void replay(const StepPlan& plan, const Reader& read, const std::function<void()>& may_stop,
              const Watch& watch);
  Tensor forward(Pass& pass) const;
  void read_logits(const StepPlan& plan, const Pass& pass, const Tensor& state, const Reader& read,
                   const std::function<void()>& may_stop, const Watch& watch);

  DescriptorReserve descriptors_;
  ProcessGroup& process_group_;
  ModelSlice model_slice_;
  int64_t overrun_tokens_;
  bool speculates_;
  Config config_;
  ModelInfo info_;
  std::string precision_;
  Checkpoint checkpoint_;
  ModelSpec described_;
  Resources resources_;
  std::unique_ptr<Backend> backend_;
  DeviceInfo empty_device_;  // before the weights
  std::unique_ptr<Model> model_;
  std::map<std::string, std::string> kernels_;
  CacheLayout layout_;
  std::unique_ptr<DiskTier> disk_;
  std::optional<OutdatedEntries> outdated_;
  std::optional<CacheGrowth> growth_;
  SchedulerOptions scheduler_options_;
  std::unique_ptr<PageStore> store_;
  std::unique_ptr<Exchange> exchange_;
  Ops ops_;
  std::optional<DecodeGraphs> graphs_;
};

}  // namespace farspan
