#include "plan/released_keys.h"

#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <string_view>
#include <system_error>

#include "checkpoint/json.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan::release_0_1 {
namespace {

constexpr int64_t kPageTokens = 128;

struct Formats {
  int weight_bits = 16;
  int page_bits = 16;
  std::string_view cache = "16-bit";
};

bool is_packable(const TrackSpec& track) {
  return track.value_width > 0 && !track.value_in_key && track.ratio == 1 && track.top_k == 0 &&
         !track.window;
}

// The release had no kv_cache_dtype "float16". It stands for the default where that had no packed 12 bits.
Formats formats_for(const EngineOptions& options, const ModelSpec& spec, bool is_tuned) {
  const std::string& cache = options.kv_cache_dtype;
  if (options.dtype == "float32") return {32, 32, cache == "fp8" ? "fp8" : "float32"};
  Formats formats;
  if (is_tuned) {
    if (options.dtype == "bfloat16") formats = {12, 12};
    if (options.dtype == "auto" && !spec.has_experts)
      formats = {2 * spec.weights.bf16_values > spec.weights.common_values ? 12 : 16, 12};
    if (cache == "fp8" || cache == "float16" || !std::ranges::all_of(spec.tracks, is_packable))
      formats.page_bits = 16;
    if (options.quantization) formats.weight_bits = 8;
    if (cache == "int8") formats.page_bits = 8;
  }
  if (formats.page_bits < 16) {
    formats.cache = formats.page_bits == 8 ? "int8" : "12-bit";
  } else if (cache == "fp8" || (spec.model_type.starts_with("deepseek") && spec.weights.coded_bytes > 0)) {
    formats.cache = "fp8";
  }
  return formats;
}

// A block holds 16 rows of one head, in lines of 64 bytes for the keys, the values and the scales of each.
int64_t tuned_block_bytes(const TrackSpec& track, int bits) {
  const int64_t key_lines = bits == 8    ? round_up(track.key_width, 64) / 4
                            : bits == 12 ? round_up(track.key_width, 8) / 8 * 3
                                         : ceil_div(track.key_width, 32 / bits);
  return 64 * (2 + key_lines + ceil_div(track.value_width, 16) * bits / 2);
}

int64_t packed_page_bytes(const TrackSpec& track, const Formats& formats, bool is_tuned, bool on_gpu) {
  const int64_t rows = track.heads * kPageTokens;
  if (is_tuned) return rows / 16 * tuned_block_bytes(track, formats.page_bits);
  if (on_gpu && formats.page_bits == 16 && std::max(track.key_width, track.value_width) <= 256)
    return rows * 2 * (round_up(track.key_width, 8) + round_up(track.value_width, 8));
  return rows * 4 * (track.key_width + track.value_width);
}

int64_t row_bytes(const TrackSpec& track, std::string_view format) {
  const auto bytes_of = [&](int64_t width) {
    if (format != "fp8") return width * (format == "float32" ? 4 : 2);
    const int64_t group = track.coding.group;
    return width / (track.coding.codes == DType::e2m1x2 ? 2 : 1) +
           (group > 0 && width % group == 0 ? width / group : 1);
  };
  const int64_t uncoded = format == "fp8" ? track.uncoded_width : 0;
  const int64_t value = track.value_in_key || track.value_width == 0 ? 0 : bytes_of(track.value_width);
  return track.heads * round_up(2 * uncoded + bytes_of(track.key_width - uncoded) + value, 4);
}

std::string track_identity(const TrackSpec& track, const Formats& formats, bool is_tuned, bool on_gpu) {
  const std::string_view format = track.window && track.window->pooled ? "float32" : formats.cache;
  int64_t rows = kPageTokens / track.ratio;
  int64_t records = track.top_k > 0 ? rows : 1;
  if (track.window) {
    const auto kept = static_cast<uint64_t>(track.window->unit + track.window->back);
    rows = std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(kept / 2)), 1, 16);
    records = 0;
  }
  const int64_t bytes = formats.cache != "fp8" && is_packable(track)
                            ? packed_page_bytes(track, formats, is_tuned, on_gpu)
                            : rows * row_bytes(track, format);
  return text("\n{} {} {} {}", format, rows, bytes, records);
}

std::string status_of(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path target = std::filesystem::canonical(path, ignored);
  const std::string name = target.filename();
  struct stat file {};
  stat(path.c_str(), &file);
  if (target.parent_path().filename() == "blobs" && name.size() == 64 &&
      name.find_first_not_of("0123456789abcdef") == std::string::npos) {
    return text("{} {}", file.st_size, name);
  }
  return text("{} {} {}.{} {}.{}", file.st_size, file.st_ino, file.st_mtim.tv_sec, file.st_mtim.tv_nsec,
              file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
}

}  // namespace

std::string shards_identity(const Checkpoint& checkpoint) {
  std::string identity;
  for (const auto& [name, header] : checkpoint.headers())
    identity += text("{} {} {}\n", name, Digest::of(header).hex(), status_of(checkpoint.folder() / name));
  return identity;
}

Digest cache_key(const std::filesystem::path& folder, const EngineOptions& options, const ModelSpec& spec,
                 const std::string& processor, const Sharding& sharding, const std::string& shards) {
  const bool on_gpu = options.device == "cuda";
  const bool is_tuned = !on_gpu && processor != "reference";
  const Formats formats = formats_for(options, spec, is_tuned);
  const std::string overrides = options.hf_overrides.empty() ? "{}" : options.hf_overrides;
  std::string identity =
      text("format 1\narithmetic 3 {} {}{}\n{}{}{}", processor, formats.weight_bits,
           sharding.ranks > 1 ? text(", rank {} of {}", sharding.rank, sharding.ranks) : "", shards,
           Json::read(folder / "config.json", Json::Blame::argument).dump(),
           Json::parse(overrides, "hf_overrides", Json::Blame::argument).dump());
  for (const TrackSpec& track : spec.tracks) identity += track_identity(track, formats, is_tuned, on_gpu);
  return Digest::of(identity);
}

}  // namespace farspan::release_0_1
