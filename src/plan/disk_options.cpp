#include "plan/disk_options.h"

#include <charconv>
#include <string_view>

#include "checkpoint/config.h"
#include "core/error.h"
#include "plan/released_keys.h"

namespace farspan {
namespace {

// The labels of release 0.1.0 name no version.
constexpr std::string_view kVersionInLabel = ", arithmetic ";
constexpr size_t kMaxNameInLabel = 80;  // so that the header has room for the version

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

}  // namespace

std::string processor_name(const Plan& plan, const std::string& gpu_name) {
  if (plan.backend.kind == BackendPlan::Kind::cuda) return gpu_name;
  return plan.backend.kind == BackendPlan::Kind::reference ? "reference"
                                                           : rounding_of(plan.backend.instruction_set);
}

std::string disk_identity(const Plan& plan, const CacheOrigin& origin) {
  return text("arithmetic {} {} {}{}{}\n{}{}{}", kArithmeticVersion, origin.processor,
              format_info(plan.formats.weights).bits,
              origin.has_blocks ? activations_suffix(plan.formats.activations) : "",
              rank_suffix(origin.sharding), origin.weights, origin.config, literal_disk_key(plan.options));
}

DiskOptions disk_options(const Plan& plan, const ModelSpec& spec, const Checkpoint& checkpoint,
                         const Config& config, const std::string& processor, Folder::Mode mode,
                         ProcessGroup& process_group) {
  const EngineOptions& options = plan.options.given();
  const std::filesystem::path& folder = checkpoint.folder();
  const Sharding& sharding = process_group.rank_info().world;
  const std::string shards = of_all_ranks(process_group, checkpoint.identity());
  // A rank's rows depend on the matrices of the others too.
  const bool has_blocks = process_group.max(spec.weights.block_values) > 0;
  DiskOptions disk{
      .kv_dir = *options.kv_dir,
      .cap = options.kv_disk,
      .identity = disk_identity(plan, {processor, sharding, shards, config.identity(), has_blocks}),
      .label = text("{} ({}, {} cache, {}{}{}{})", model_name(checkpoint),
                    options.quantization.value_or(options.dtype), name_of(plan.formats.cache), processor,
                    rank_suffix(sharding), kVersionInLabel, kArithmeticVersion),
      .ranks_per_folder = process_group.rank_info().local.ranks,
      .mode = mode};
  if (config.is_of_gguf()) return disk;  // no earlier release read those
  disk.outdated_key =
      release_0_1::cache_key(folder, options, spec, processor, sharding,
                             of_all_ranks(process_group, release_0_1::shards_identity(checkpoint)));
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
