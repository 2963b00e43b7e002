#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace farspan {

// A fresh folder that is removed, with all it holds, when this ends.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Makes the folders on the way to `name`.
  void write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

// A safetensors file with this header, true or not.
std::string safetensors_bytes(std::string_view header, std::string_view data);

constexpr int32_t kTinyVocabulary = 101;

struct TinyModel {
  int64_t layers = 2;
  int64_t hidden = 48;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 16;
  int64_t intermediate = 80;
  int64_t experts = 0;  // if any, each token takes three
  int64_t max_positions = 4096;
};

// The V4s have a layer of each kind, with the published window and ratios. The quantised one has FP8 layers
// and FP4 experts. Indexers keep 24 rows.
enum class Family : uint8_t {
  qwen3,
  qwen3_moe,
  deepseek_v3,
  deepseek_v32,
  deepseek_v4,
  deepseek_v4_quantised,
  qwen3_5
};

// A model with random bfloat16 weights and no end-of-text token. The files are the same on every machine.
class TinyCheckpoint : public ScratchFolder {
 public:
  // A Qwen3, or Qwen3-MoE, of that shape.
  explicit TinyCheckpoint(const TinyModel& model = {});
  explicit TinyCheckpoint(Family family);
};

// Copies a model into `hub`, as the hub's cache keeps one: its weights are `blob` there, behind a link.
// Returns the model's folder.
std::filesystem::path hub_snapshot(const std::filesystem::path& model, const std::filesystem::path& hub,
                                   const std::filesystem::path& blob = "blobs/" + std::string(64, 'a'));

// Random ids, the same on every machine. A shorter list is a prefix of a longer one with the same seed.
std::vector<int32_t> tiny_tokens(int64_t count, uint32_t seed = 0);

}  // namespace farspan
