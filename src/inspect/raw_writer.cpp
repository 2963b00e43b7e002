#include "inspect/raw_writer.h"

#include <system_error>
#include <vector>

#include "core/error.h"
#include "engine/hooks/tap_names.h"
#include "formats/numbers.h"
#include "inspect/raw_ownership.h"
#include "models/quantization.h"
#include "models/rope.h"
#include "models/weights.h"

namespace farspan {

std::string RawWriter::pattern_for(int64_t layer) {
  std::string pattern;
  for (const char* stage : {"x_input", "x_normed", "[qk]_normed", "[qk]_roped", "attn_out", "final_out"})
    pattern.append(pattern.empty() ? "" : ",").append(LayerTap{layer, stage}.name());
  return pattern;
}

RawWriter::RawWriter(const std::filesystem::path& folder, int64_t layer, int64_t start_position)
    : folder_(folder), shape_{.layer = layer, .start_position = start_position} {
  std::error_code error;
  if (std::filesystem::create_directories(folder, error)) {
    // Some file systems have no permissions to set.
    std::error_code ignored;
    std::filesystem::permissions(folder, std::filesystem::perms::owner_all, ignored);
  }
  if (error) refuse_file("{}: cannot be made a folder: {}", folder.string(), error.message());
  file("shape.txt");
}

OutputFile& RawWriter::file(const std::string& name) {
  return files_.try_emplace(name, folder_ / name).first->second;
}

void RawWriter::write(const std::string& name, std::span<const float> values, int64_t first) {
  std::vector<uint16_t> codes(values.size());
  narrow(values.data(), std::ssize(values), DType::bf16, codes.data());
  file(name + ".bin").write(codes.data(), 2 * std::ssize(codes), 2 * first);
}

void RawWriter::add(const Tap& tap) {
  const std::string stage(tap.name.substr(tap.name.rfind('.') + 1));
  const Tensor& value = tap.value;
  const int64_t first = tap.positions[0] * value.strides[0];
  if (stage == kAnglesTap) {
    for (const int side : {0, 1}) {
      std::vector<float> table;
      for (int64_t half = 0; half < 2 * value.shape[0]; ++half) {
        const float* row = value.at<float>(half / 2, side);
        table.insert(table.end(), row, row + value.shape[2]);
      }
      write(side == 0 ? "cos" : "sin", table, first);
    }
    return;
  }
  write(stage, {value.at<float>(), static_cast<size_t>(value.shape.elements())}, first);
  if (stage == "x_input") shape_.width = value.shape[1];
  if (stage == "k_roped") {
    shape_.kv_heads = value.shape[1];
    shape_.head_width = value.shape[2];
  }
}

void RawWriter::close(const Config& config, const Checkpoint& checkpoint, int64_t heads,
                      std::span<const Token> tokens) {
  const RopeConfig rope = RopeConfig::read(config);
  const Json eps = config["rms_norm_eps"];
  shape_.tokens = std::ssize(tokens);
  shape_.heads = heads;
  shape_.eps = eps ? eps.number() : 1e-6;
  shape_.theta = rope.theta;
  shape_.scaled_rope = rope.type != RopeConfig::Type::plain || !rope.divisors.empty();
  const std::string lines = shape_.lines();
  file("shape.txt").write(lines.data(), std::ssize(lines), 0);
  std::vector<int32_t> words{static_cast<int32_t>(tokens.size())};
  words.insert(words.end(), tokens.begin(), tokens.end());
  file("token_ids.bin").write(words.data(), std::ssize(words) * int64_t{sizeof(int32_t)}, 0);

  Weights weights(checkpoint, nullptr, {}, {}, check_quantization(config));
  std::vector<std::filesystem::path> stale;  // an earlier trace of another model left these
  for (const RawFile& raw : raw_files(shape_)) {
    const std::string name = text("model.layers.{}.{}", shape_.layer, raw.in_layer);
    if (raw.role == RawFile::Role::stage) continue;
    if (!weights.contains(name)) {
      stale.push_back(folder_ / (raw.name + ".bin"));
    } else if (raw.shape.rank() == 1) {
      write(raw.name, weights.vector(name, raw.shape), 0);
    } else {
      const Weight matrix = weights.linear(name.substr(0, name.rfind('.')), raw.shape).weight;
      std::vector<float> row(matrix.inputs());
      for (int64_t output = 0; output < matrix.outputs(); ++output) {
        matrix.read(output, 0, matrix.inputs(), row.data());
        write(raw.name, row, output * matrix.inputs());
      }
    }
  }
  require_replaceable_folder(folder_);
  record_own_files(folder_, files_);
  for (auto& [name, written] : files_) written.commit();
  for (const std::filesystem::path& path : stale) std::filesystem::remove(path);
}

}  // namespace farspan
