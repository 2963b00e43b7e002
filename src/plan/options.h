#pragma once

// The table of the engine's options. The checks, the ranks' wire format, the Python keywords and the flags
// all come from it. An option's type and default are those of its member of EngineOptions.

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>

#include "farspan/engine.h"

namespace farspan {

// Each enum has its names in the same order. The empty name is the value of an option that is unset.
enum class ModelDtype : uint8_t { automatic, bfloat16, float16, float32 };
inline constexpr std::string_view kModelDtypes[] = {"auto", "bfloat16", "float16", "float32"};
enum class DeviceKind : uint8_t { automatic, cpu, cuda };
inline constexpr std::string_view kDeviceKinds[] = {"auto", "cpu", "cuda"};
enum class CacheDtype : uint8_t { automatic, float16, fp8, int8 };
inline constexpr std::string_view kCacheDtypes[] = {"auto", "float16", "fp8", "int8"};
enum class Quantization : uint8_t { int8, none };
inline constexpr std::string_view kQuantizations[] = {"int8", ""};
enum class Speculation : uint8_t { ngram, mtp, none };
inline constexpr std::string_view kSpeculations[] = {"ngram", "mtp", ""};

constexpr int kMaxEngineThreads = 1024;

struct Option {
  template <class... Types>
  using MemberOf = std::variant<Types EngineOptions::*...>;

  // The kind says how a value is checked, and how Python and the command line spell it.
  enum class Kind : uint8_t {
    boolean,
    integer,
    count,  // an integer whose flag takes 32K or 1M
    power_of_two,
    size,  // bytes, or a string such as "2GiB"
    fraction,
    choice,
    folder,
    json,
    command,
  };
  // An option that changes the cached values must enter the key of a kv_dir's entries.
  enum class DiskKey : uint8_t {
    no,
    resolved,  // through what it resolves to: the formats, the processor, the rank or the config
    literal,   // as its name and value. The default adds nothing, so a new option keeps the old keys.
  };

  const char* name;
  MemberOf<bool, int64_t, std::optional<int>, std::optional<int64_t>, std::optional<double>, std::string,
           std::optional<std::string>, std::optional<std::filesystem::path>, std::vector<std::string>>
      member;
  Kind kind;
  int64_t min = 1;
  int64_t max = std::numeric_limits<int32_t>::max();
  std::span<const std::string_view> choices{};
  const char* advice = "";  // ends the refusal of another choice
  bool for_gpu = false;     // the CPU ignores it, and does not check an integer's range
  DiskKey disk_key = DiskKey::no;
  const char* metavar = "N";
  const char* help = "";  // the flag adds a default that is a number or true
};

// clang-format off
inline constexpr auto kOptions = [] {
#define FARSPAN_OPTION(field, of_kind, ...) \
  Option{.name = #field, .member = &EngineOptions::field, .kind = Option::Kind::of_kind, __VA_ARGS__}
  constexpr Option::DiskKey kResolved = Option::DiskKey::resolved;
  return std::array{
    FARSPAN_OPTION(dtype, choice, .choices = kModelDtypes, .disk_key = kResolved, .metavar = "TYPE",
        .help = "auto; bfloat16 (12 bits stored) or float16 (16), which both keep a quantised model's "
                "activations in 16 bits; or float32, which rounds nothing"),
    FARSPAN_OPTION(device, choice, .choices = kDeviceKinds, .disk_key = kResolved, .metavar = "NAME",
        .help = "auto, cpu or cuda; `farspan plan` says what auto would choose"),
    FARSPAN_OPTION(threads, integer, .max = kMaxEngineThreads,
        .help = "default: the physical cores that it may use"),
    FARSPAN_OPTION(max_model_len, count,
        .help = "tokens of a prompt and its answer; default: the model's length"),
    FARSPAN_OPTION(max_num_seqs, count,
        .help = "requests that run at once"),
    FARSPAN_OPTION(max_num_batched_tokens, count,
        .help = "the most tokens of one step"),
    FARSPAN_OPTION(kvcache_block_size, power_of_two, .min = 16, .max = 4096,
        .help = "tokens per page"),
    FARSPAN_OPTION(enable_prefix_caching, boolean,
        .help = "reuse the computed start of an earlier prompt"),
    FARSPAN_OPTION(kv_cache_dtype, choice, .choices = kCacheDtypes, .disk_key = kResolved, .metavar = "TYPE",
        .help = "auto; float16; or in 8 bits int8, or for DeepSeek fp8"),
    FARSPAN_OPTION(kv_memory, size, .max = int64_t{16} << 40, .metavar = "SIZE",
        .help = "the KV cache's RAM, such as 512MiB; default: sized from free memory"),
    FARSPAN_OPTION(kv_dir, folder, .metavar = "DIR",
        .help = "a folder where the KV cache goes on beyond --kv-memory, and outlives the process"),
    FARSPAN_OPTION(kv_disk, size, .max = int64_t{1} << 60, .metavar = "SIZE",
        .help = "the most that --kv-dir holds; default: four fifths of the free space"),
    FARSPAN_OPTION(hf_overrides, json, .disk_key = kResolved, .metavar = "JSON",
        .help = "an object laid over config.json, for YaRN say"),
    FARSPAN_OPTION(enable_cpu_offload, boolean, .for_gpu = true,
        .help = "keep the KV cache in RAM, and stream it through the GPU"),
    FARSPAN_OPTION(num_gpu_blocks, integer, .max = 1 << 24, .for_gpu = true,
        .help = "pages of KV cache on the GPU, or with offload its slots for streaming"),
    FARSPAN_OPTION(gpu_memory_utilization, fraction, .for_gpu = true, .metavar = "SHARE",
        .help = "the share of the GPU's memory to use; default 0.9"),
    FARSPAN_OPTION(enforce_eager, boolean, .for_gpu = true,
        .help = "decode without CUDA graphs"),
    FARSPAN_OPTION(tensor_parallel_size, integer, .max = 1024, .disk_key = kResolved,
        .help = "ranks that share the model, each with its threads and cache; needs MPI"),
    FARSPAN_OPTION(launcher, command, .metavar = "COMMAND",
        .help = "what starts the ranks, such as 'mpirun --host a,b' or srun; default: all here"),
    FARSPAN_OPTION(quantization, choice, .choices = kQuantizations,
        .advice = "; a quantised checkpoint needs none", .disk_key = kResolved, .metavar = "TYPE",
        .help = "int8: for speed, round float weights as they are loaded, or a quantised model's activations"),
    FARSPAN_OPTION(speculative, choice, .choices = kSpeculations, .disk_key = kResolved, .metavar = "METHOD",
        .help = "ngram drafts from the context, and mtp also with the model's own head; the output is the same"),
    FARSPAN_OPTION(n_cpu_moe, integer, .min = 0, .for_gpu = true, .disk_key = kResolved,
        .help = "keep the routed experts of the first N layers in RAM; default: those that do not fit the GPU"),
  };
#undef FARSPAN_OPTION
}();
// clang-format on

// Options that have passed the table's checks and do not contradict each other. The enums hide the strings of
// the same names, so that nothing past this point can compare a string.
struct ParsedOptions : EngineOptions {
  // Throws std::invalid_argument, naming the option.
  ParsedOptions(const EngineOptions& given = {});

  const EngineOptions& given() const { return *this; }
  bool on_gpu() const { return device == DeviceKind::cuda; }
  // The disk lies below pinned memory, so kv_dir implies offload.
  bool offloads() const { return on_gpu() && (enable_cpu_offload || kv_dir); }
  bool has_experts_in_ram() const { return on_gpu() && n_cpu_moe > 0; }
  // The option that asks for 8-bit integers, as a message names it, or null.
  const char* int8_option() const;

  ModelDtype dtype;
  DeviceKind device;
  CacheDtype kv_cache_dtype;
  Quantization quantization;
  Speculation speculative;
  int64_t overrun_tokens = 0;  // see ModelSlice
};

// The part of a disk key that the options marked DiskKey::literal make.
std::string literal_disk_key(const EngineOptions& options, std::span<const Option> table = kOptions);

// References to all the members, by which parallel/wire.h sends them.
inline auto fields_of(EngineOptions& options) {
  return [&]<size_t... Row>(std::index_sequence<Row...>) {
    return std::tie(options.*std::get<kOptions[Row].member.index()>(kOptions[Row].member)...);
  }
  (std::make_index_sequence<kOptions.size()>());
}

}  // namespace farspan
