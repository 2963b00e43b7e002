#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "inspect/raw_folder.h"
#include "inspect/report.h"
#include "inspect/rounding.h"

namespace farspan {

// The mapped stages of one forward pass: a trace, any other safetensors file, or a raw folder.
class Dump {
 public:
  struct Stage {
    Tensor value;
    std::optional<std::vector<int64_t>> rows{};  // rising: the tokens that it has, if not all
  };

  Dump(const std::filesystem::path& path, RawFolder::Need need);

  // A raw folder has no stages until it is told which layer it holds.
  bool is_raw() const { return raw_.has_value(); }
  void place_in_layer(int64_t layer);
  // Returns the layer that shape.txt states, or that all of a trace's taps belong to.
  std::optional<int64_t> only_layer() const;

  // Whether `farspan vectors` wrote the file.
  bool is_kernel_result() const { return is_kernel_result_; }
  const std::string& name() const { return name_; }
  const std::map<std::string, Stage>& stages() const { return stages_; }
  // The tensors that are no taps and have a dtype or a rank that cannot be compared.
  const std::vector<std::string>& unread() const { return unread_; }
  const TokenRows& rows() const { return rows_; }
  // The number of query heads, or 0 if that is not known.
  int64_t heads() const { return heads_; }
  // The layers that have linear attention, by what it says of itself or by their stages.
  const std::set<int64_t>& linear_layers() const { return linear_layers_; }
  // The coarsest of what it says of itself, its dtypes, and the format that most of its stages fit exactly.
  Precision precision() const;
  // Gives back the memory that reading a stage took.
  void release(const Stage& stage) const;

 private:
  void read_safetensors();
  std::vector<int64_t> integers(const std::string& name, const Tensor& list) const;

  std::string name_;
  std::optional<RawFolder> raw_;
  std::optional<SafetensorsFile> file_;
  std::map<std::string, Stage> stages_;
  std::vector<std::string> unread_;
  TokenRows rows_;
  int64_t heads_ = 0;
  std::set<int64_t> linear_layers_;
  bool is_kernel_result_ = false;
  Precision stated_ = kPrecisions.front();
};

}  // namespace farspan
