#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "core/finally.h"
#include "engine/harness.h"

#ifdef __SANITIZE_THREAD__
extern "C" void __tsan_ignore_thread_begin();
extern "C" void __tsan_ignore_thread_end();
#endif

namespace farspan {

namespace fs = std::filesystem;

// Returns how often to repeat a test: `count` times, or fewer under a sanitizer.
constexpr int trials(int count) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return (count + 24) / 25;
#else
  return count;
#endif
}

struct TieredModel {
  const char* name;
  Family family;
  const char* dtype = "auto";
  const char* kv_cache_dtype = "auto";
};

inline void PrintTo(const TieredModel& model, std::ostream* out) { *out << model.name; }

constexpr TieredModel kDense{"Qwen3", Family::qwen3};
// Its pages are large enough to bypass the file cache.
constexpr TieredModel kReadDirectly{"MoeFloat32", Family::qwen3_moe, "float32"};
constexpr TieredModel kSparse{"V32", Family::deepseek_v32};
constexpr TieredModel kCompressed{"V4Quantised", Family::deepseek_v4_quantised};
constexpr TieredModel kHybrid{"Hybrid", Family::qwen3_5};

// A tiny model, and a folder for its cache.
class Tiered : public testing::TestWithParam<TieredModel> {
 protected:
  static EngineOptions in_memory(EngineOptions options = {}) {
    options.dtype = GetParam().dtype;
    if (options.kv_cache_dtype == "auto") options.kv_cache_dtype = GetParam().kv_cache_dtype;
    options.threads = options.threads.value_or(1);
    return options;
  }
  EngineOptions on_disk(EngineOptions options = {}) const {
    options.kv_dir = scratch.path();
    return in_memory(options);
  }
  Engine open(const EngineOptions& options = {}) const { return Engine(checkpoint.path(), on_disk(options)); }

  // Returns the minimum kv_memory, as the refusal of a smaller one names it.
  int64_t min_memory() const {
    try {
      open({.kv_memory = 1});
    } catch (const std::invalid_argument& error) {
      return std::stoll(std::string(error.what()).substr(std::string("kv_memory must be at least ").size()));
    }
    throw std::logic_error("one byte was enough");
  }
  // Returns the minimum kv_memory, plus room for the cache of so many tokens.
  int64_t memory_for(int64_t tokens) const { return min_memory() + tokens * bytes_per_token(); }
  int64_t bytes_per_token() const { return Engine(checkpoint.path(), in_memory()).info().kv_bytes_per_token; }

  static Job job_of(int64_t length, uint32_t seed = 0, int64_t new_tokens = 4) {
    return {tiny_tokens(length, seed), sampled(seed, new_tokens)};
  }
  static Completion answer(Engine& engine, const Job& job) { return engine.generate(job.prompt, job.params); }
  Completion cold(const Job& job, const EngineOptions& options = {}) const {
#ifdef __SANITIZE_THREAD__
    // One thread with no disk cannot race, and watching it would take as long as the run that is tested.
    __tsan_ignore_thread_begin();
    const Finally watch_again([] { __tsan_ignore_thread_end(); });
#endif
    Engine engine(checkpoint.path(), in_memory(options));
    return answer(engine, job);
  }
  // Returns cold(job_of(length, 0, new_tokens)), which is computed once for all the tests of a model.
  const Completion& cold_once(int64_t length, int64_t new_tokens = 4) const {
    static std::map<std::tuple<Family, std::string, std::string, int64_t, int64_t>, Completion> known;
    Completion& completion =
        known[{GetParam().family, GetParam().dtype, GetParam().kv_cache_dtype, length, new_tokens}];
    if (completion.tokens.empty()) completion = cold(job_of(length, 0, new_tokens));
    return completion;
  }
  // Runs the job in a new engine.
  Completion after_restart(const Job& job, const EngineOptions& options = {}) const {
    Engine engine = open(options);
    return answer(engine, job);
  }

  fs::path folder() const { return scratch.path() / "farspan-kv"; }
  std::vector<fs::path> entries(const std::string& extension = "") const {
    std::vector<fs::path> paths;
    for (const fs::path& path : fs::directory_iterator(folder())) {
      if (extension.empty() ? path.has_extension() : path.extension() == extension) paths.push_back(path);
    }
    std::ranges::sort(paths);
    return paths;
  }
  int64_t bytes_on_disk() const {
    int64_t bytes = 0;
    for (const fs::directory_entry& file : fs::directory_iterator(folder())) {
      std::error_code gone;
      const auto size = static_cast<int64_t>(file.file_size(gone));
      bytes += gone ? 0 : size;
    }
    return bytes;
  }

  TinyCheckpoint checkpoint{GetParam().family};
  ScratchFolder scratch;
};

}  // namespace farspan
