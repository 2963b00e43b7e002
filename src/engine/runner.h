#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/disk/outdated.h"
#include "core/function_ref.h"
#include "engine/cache_keep.h"
#include "engine/decode_graphs.h"
#include "engine/hooks/watch.h"
#include "engine/loaded_model.h"
#include "engine/output_head.h"
#include "engine/request_limits.h"
#include "engine/step_ahead.h"
#include "engine/step_integers.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "scheduler/scheduler.h"

namespace farspan {

struct DiskReport {
  DiskCounters counters{};
  int64_t folder_bytes = 0;
};

// Runs the scheduler's steps on a loaded model, or on one rank's shard of it. It knows nothing of requests.
class Runner {
 public:
  // The options have been checked. All ranks make their runners together, and then make the same calls.
  // `system_root` holds proc/ and sys/.
  Runner(const std::filesystem::path& folder, const EngineOptions& options,
         const ModelSlice& model_slice = {}, ProcessGroup& process_group = ProcessGroup::alone(),
         const std::filesystem::path& system_root = "/");
  virtual ~Runner() = default;

  // Calls must not overlap. `may_stop` is called between layers, and throws to abandon the step. Returns
  // whether a hook patched a layer. The device may still be computing the plan's `next` batch.
  virtual bool run(const StepPlan& plan, const Readers& readers, const std::function<void()>& may_stop,
                   const Watch& watch);
  // Sets up a plan's step as `run` does, and leaves the computing to `body`.
  void pass(const StepPlan& plan, FunctionRef<void(Pass&)> body);
  // Starts to write the pages that are due, or with `all` returns when all are written. No step may be
  // running.
  virtual void write_pages(bool all);
  // Removes the entries that the previous prefix of a refresh has replaced, and gives the next prefix. No
  // request may be running. The counts cover all ranks.
  RefreshState advance_refresh();
  // Calls `keep_prefix` on every rank. There is a disk, and no step may be running.
  virtual bool keep(const KeepOrder& order) { return keep_prefix(order, *disk(), layout(), process_group_); }

  // Any thread may call these two.
  virtual DiskReport disk_report() const;
  virtual std::vector<std::string> take_warnings();

  bool speculates() const { return loaded_.plan.options.speculative != Speculation::none; }
  // Whether it makes use of a plan's `next` batch. With experts in RAM the host has no time to gain.
  bool runs_ahead() const {
    return graphs_ && head_.samples_on_device() && !speculates() && !loaded_.expert_backend;
  }
  const Model& model() const { return *loaded_.model; }
  const ModelInfo& info() const { return loaded_.info; }
  // The coarsest rounding of the weights and the KV cache, as a trace names it.
  const std::string& precision() const { return loaded_.plan.precision; }
  const std::map<std::string, std::string>& kernels() const { return loaded_.kernels; }
  const SchedulerOptions& scheduler_options() const { return loaded_.scheduler_options; }
  const CacheLayout& layout() const { return loaded_.plan.layout; }
  PageStore& store() { return *loaded_.store; }
  ThreadPool& thread_pool() const { return loaded_.thread_pool(); }
  // Null on the CPU.
  Device* device() const { return ops_.device(); }
  // Null without kv_dir.
  DiskTier* disk() const { return loaded_.disk.get(); }
  RequestLimits limits() const { return {loaded_.plan, loaded_.spec, scheduler_options().cache, disk()}; }

 protected:
  ProcessGroup& process_group() const { return process_group_; }
  // Makes the page manager call these tiers in place of the page store's own.
  void use_tiers(LowerTiers& tiers) { loaded_.scheduler_options.cache.tiers = &tiers; }
  // `tokens` is a prefix that has been computed again, or empty. All ranks call this together.
  virtual RefreshState retire_outdated(const std::vector<int32_t>& tokens);

 private:
  // The plan's first `drawn` tokens are on the device already.
  void pass(const StepPlan& plan, int64_t drawn, const AttentionObserver& observer,
            FunctionRef<void(Pass&)> body);
  void decode(const StepPlan& plan, const Readers& readers, const std::function<void()>& may_stop,
              const Watch& watch);
  PassResult replay(StepPlan plan, int64_t drawn, FunctionRef<void()> may_stop);
  Tensor forward(Pass& pass) const;

  ProcessGroup& process_group_;
  LoadedModel loaded_;
  std::optional<OutdatedEntries> outdated_;
  Ops ops_;
  StepIntegers integers_{ops_};
  OutputHead head_{loaded_, ops_, process_group_};
  std::optional<Drafter> drafter_;
  std::optional<DecodeGraphs> graphs_;
  std::optional<StepAhead> ahead_;
};

}  // namespace farspan
