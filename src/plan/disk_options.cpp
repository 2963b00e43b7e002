#include "plan/disk_options.h"

#include <algorithm>
#include <charconv>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "checkpoint/config.h"
#include "core/error.h"
#include "ops/arithmetic_version.h"
#include "plan/released_keys.h"

namespace farspan {
namespace {

// The labels of release 0.1.0 name no version.
constexpr std::string_view kVersionInLabel = ", arithmetic ";
// These leave the header room for the version.
constexpr size_t kMaxNameInLabel = 80;
constexpr size_t kMaxLabelBeforeVersion = 166;

// The name of a folder in the hub's cache is a commit; two levels up is the model's.
std::string model_name(const Checkpoint& checkpoint) {
  if (!checkpoint.gguf_file().empty())
    return checkpoint.headers().begin()->first.substr(0, kMaxNameInLabel);  // that of its first part
  std::filesystem::path path = std::filesystem::canonical(checkpoint.folder());
  if (path.parent_path().filename() == "snapshots") path = path.parent_path().parent_path();
  return path.filename().string().substr(0, kMaxNameInLabel);
}

std::string shell_word(const std::filesystem::path& path) {
  const std::string word = std::filesystem::absolute(path);
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./,:@";
  if (word.find_first_not_of(kPlain) == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return quoted + "'";
}

std::string rank_suffix(const Sharding& sharding) {
  return sharding.ranks > 1 ? text(", rank {} of {}", sharding.rank, sharding.ranks) : "";
}

std::string_view activations_suffix(Activations activations) {
  if (activations == Activations::by_block_type) return ", blocks by type";
  return activations == Activations::bits8 ? ", blocks by 8" : ", blocks by 16";
}

// A rank's rows depend on the shards that only others have read.
std::string of_all_ranks(ProcessGroup& process_group, const std::string& own) {
  std::string all;
  for (const std::string& part : process_group.all_gather(own)) all += part;
  return all;
}

CacheOrigin origin_of(const ModelSpec& spec, const Checkpoint& checkpoint, const Config& config,
                      ProcessGroup& process_group) {
  return {.sharding = process_group.rank_info().world,
          .weights = of_all_ranks(process_group, checkpoint.identity()),
          .config = config.identity(),
          // A rank's rows depend on the matrices of the others too.
          .has_blocks = process_group.max(spec.weights.block_values) > 0};
}

Digest outdated_key(const Plan& plan, const ModelSpec& spec, const Checkpoint& checkpoint,
                    ProcessGroup& process_group) {
  return release_0_1::cache_key(checkpoint.folder(), plan.options.given(), spec, plan.processor,
                                process_group.rank_info().world,
                                of_all_ranks(process_group, release_0_1::shards_identity(checkpoint)));
}

}  // namespace

std::string disk_identity(const Plan& plan, const CacheOrigin& origin) {
  const auto spelled = [&](WeightFormat floats, Activations activations) {
    return text(" {}{}", format_info(floats).bits, origin.has_blocks ? activations_suffix(activations) : "");
  };
  const MatrixFormats& in_ram = plan.gpu.expert_formats;
  return text("arithmetic {} {}{}{}{}\n{}{}{}", kArithmeticVersion, plan.processor,
              spelled(plan.formats.weights, plan.formats.activations),
              plan.options.has_experts_in_ram() ? spelled(in_ram.floats, in_ram.activations) : "",
              rank_suffix(origin.sharding), origin.weights, origin.config, literal_disk_key(plan.options));
}

size_t first_with_entries(std::span<const Plan> plans, const ModelSpec& spec, const Checkpoint& checkpoint,
                          const Config& config, ProcessGroup& process_group) {
  if (plans.size() == 1) return 0;
  const CacheOrigin origin = origin_of(spec, checkpoint, config, process_group);
  std::vector<std::pair<Digest, size_t>> keys;
  for (size_t index = 0; index < plans.size(); ++index) {
    const Plan& plan = plans[index];
    keys.emplace_back(DiskTier::key_for(plan.layout, disk_identity(plan, origin)), index);
    if (!config.is_of_gguf() && !plan.options.has_experts_in_ram())
      keys.emplace_back(outdated_key(plan, spec, checkpoint, process_group), index);
  }
  size_t first = plans.size();
  try {
    const Folder folder(*plans[0].options.kv_dir);
    for (const Folder::Entry& entry : folder.list()) {
      const std::optional<EntryHeader> header = EntryHeader::read(folder.path_of(entry.name));
      for (const auto& [key, index] : keys) {
        if (header && header->key == key) first = std::min(first, index);
      }
      if (first == 0) break;
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the disk tier reports it
  }
  return process_group.broadcast(first < plans.size() ? first : 0);
}

DiskOptions disk_options(const Plan& plan, const ModelSpec& spec, const Checkpoint& checkpoint,
                         const Config& config, Folder::Mode mode, ProcessGroup& process_group) {
  const EngineOptions& options = plan.options.given();
  const std::filesystem::path& folder = checkpoint.folder();
  const CacheOrigin origin = origin_of(spec, checkpoint, config, process_group);
  const std::string label =
      text("{} ({}, {} cache, {}{}", model_name(checkpoint), options.quantization.value_or(options.dtype),
           name_of(plan.formats.cache), plan.processor, rank_suffix(origin.sharding));
  DiskOptions disk{
      .kv_dir = *options.kv_dir,
      .cap = options.kv_disk,
      .identity = disk_identity(plan, origin),
      .label = text("{}{}{})", label.substr(0, kMaxLabelBeforeVersion), kVersionInLabel, kArithmeticVersion),
      .model_path =
          std::filesystem::absolute(checkpoint.gguf_file().empty() ? folder : checkpoint.gguf_file()),
      .ranks_per_folder = process_group.rank_info().local.ranks,
      .mode = mode};
  if (config.is_of_gguf()) return disk;  // no earlier release read those
  disk.outdated_key = outdated_key(plan, spec, checkpoint, process_group);
  if (process_group.is_leader() && mode == Folder::Mode::cache) {
    disk.outdated_notice = text(
        "an earlier release stored prefixes of this model, which this one cannot use. To compute them again, "
        "run `farspan cache refresh {} {}` with this engine's flags",
        shell_word(*options.kv_dir), shell_word(folder));
  }
  return disk;
}

bool is_outdated_label(const std::string& label) {
  int version = 0;
  if (const size_t found = label.rfind(kVersionInLabel); found != std::string::npos)
    std::from_chars(label.data() + found + kVersionInLabel.size(), label.data() + label.size(), version);
  return version < kArithmeticVersion;
}

}  // namespace farspan
