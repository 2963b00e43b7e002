#include "inspect/raw_folder.h"

#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "checkpoint/config.h"
#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

constexpr size_t kMaxShapeBytes = 1 << 20;
constexpr int64_t kLastPosition = std::numeric_limits<int32_t>::max();

class ShapeLines {
 public:
  explicit ShapeLines(const std::filesystem::path& path) : path_(path.string()), file_(path) {
    std::string_view all = file_.bytes();
    if (all.size() > kMaxShapeBytes || all.find('\0') != std::string_view::npos)
      refuse_file("{}: expected a few lines of UTF-8 text", path_);
    if (all.starts_with("\xEF\xBB\xBF")) all.remove_prefix(3);
    for (const std::string_view line : split_trimmed(all, "\r\n")) {
      const std::vector<std::string_view> sides = split_trimmed(line.substr(0, line.find('#')), "=");
      if (sides.size() == 1 && sides[0].empty()) continue;
      if (sides.size() != 2) refuse_file("{}: expected lines like S=6, got '{}'", path_, line.substr(0, 80));
      const auto [known, is_new] = values_.emplace(sides[0], sides[1]);
      if (!is_new && known->second != sides[1])
        refuse_file("{}: {} is both {} and {}", path_, sides[0], known->second, sides[1]);
    }
  }

  bool has(std::string_view key) const { return values_.contains(key); }
  std::string_view word(std::string_view key) const {
    if (!has(key)) refuse_file("{}: the line {}= is missing", path_, key);
    return values_.at(key);
  }
  double number(std::string_view key, double min, double max) const {
    const std::string_view digits = word(key);
    double value = 0;
    const auto [end, fault] = std::from_chars(digits.begin(), digits.end(), value);
    if (fault != std::errc() || end != digits.end() || std::isnan(value) || value < min || value > max)
      refuse_file("{}: {} must be a number from {} to {}, got '{}'", path_, key, min, max, digits);
    return value;
  }
  int64_t integer(std::string_view key, int64_t min = 1, int64_t max = Config::kMaxSize) const {
    const double value = number(key, static_cast<double>(min), static_cast<double>(max));
    expect(value == std::floor(value), key, "a whole number");
    return static_cast<int64_t>(value);
  }
  void expect(bool holds, std::string_view key, const std::string& what) const {
    if (!holds) refuse_file("{}: {} must be {}, got {}", path_, key, what, word(key));
  }

 private:
  std::string path_;
  MappedFile file_;
  std::map<std::string_view, std::string_view> values_;
};

}  // namespace

RawShape RawShape::read(const std::filesystem::path& folder) {
  const ShapeLines lines(folder / "shape.txt");
  if (lines.has("version"))
    lines.expect(lines.integer("version") <= kVersion, "version",
                 text("at most {} for this Farspan", kVersion));
  RawShape shape{.tokens = lines.integer("S"),
                 .width = lines.integer("D"),
                 .heads = lines.integer("Hq"),
                 .kv_heads = lines.integer("Hkv"),
                 .head_width = lines.integer("Dh"),
                 .eps = lines.number("eps", 0, 1),
                 .theta = lines.number("theta", 1, 1e12)};
  lines.expect(shape.heads % shape.kv_heads == 0, "Hkv", text("a divisor of Hq, {}", shape.heads));
  lines.expect(shape.head_width % 2 == 0, "Dh", "even, for RoPE");
  const int64_t queries = shape.heads * shape.head_width;
  const int64_t keys = shape.kv_heads * shape.head_width;
  lines.expect(lines.integer("Q_DIM") == queries, "Q_DIM", text("Hq * Dh, {}", queries));
  lines.expect(lines.integer("KV_DIM") == keys, "KV_DIM", text("Hkv * Dh, {}", keys));
  if (lines.has("layer")) shape.layer = lines.integer("layer", 0);
  if (lines.has("start")) shape.start_position = lines.integer("start", 0, kLastPosition - shape.tokens);
  if (lines.has("rope")) {
    shape.scaled_rope = lines.word("rope") == "scaled";
    lines.expect(shape.scaled_rope || lines.word("rope") == "plain", "rope", "plain or scaled");
  }
  return shape;
}

std::string RawShape::lines() const {
  std::string lines =
      text("S={}\nD={}\nHq={}\nHkv={}\nDh={}\nQ_DIM={}\nKV_DIM={}\neps={}\ntheta={}\n", tokens, width, heads,
           kv_heads, head_width, heads * head_width, kv_heads * head_width, eps, theta);
  if (layer > 0) lines += text("layer={}\n", layer);
  if (start_position > 0) lines += text("start={}\n", start_position);
  if (scaled_rope) lines += "rope=scaled\n";
  return lines;
}

std::vector<RawFile> raw_files(const RawShape& shape) {
  using Role = RawFile::Role;
  const int64_t queries = shape.heads * shape.head_width;
  const int64_t keys = shape.kv_heads * shape.head_width;
  const Shape state{shape.tokens, shape.width};
  const Shape q{shape.tokens, shape.heads, shape.head_width};
  const Shape k{shape.tokens, shape.kv_heads, shape.head_width};
  const Shape table{shape.tokens, shape.head_width};
  return {{"w_input_norm", {shape.width}, Role::weight, "input_layernorm.weight"},
          {"w_q_proj", {queries, shape.width}, Role::weight, "self_attn.q_proj.weight"},
          {"w_k_proj", {keys, shape.width}, Role::weight, "self_attn.k_proj.weight"},
          {"w_v_proj", {keys, shape.width}, Role::weight, "self_attn.v_proj.weight"},
          {"w_o_proj", {shape.width, queries}, Role::weight, "self_attn.o_proj.weight"},
          {"w_q_norm", {shape.head_width}, Role::optional_weight, "self_attn.q_norm.weight"},
          {"w_k_norm", {shape.head_width}, Role::optional_weight, "self_attn.k_norm.weight"},
          {"b_q_proj", {queries}, Role::optional_weight, "self_attn.q_proj.bias"},
          {"b_k_proj", {keys}, Role::optional_weight, "self_attn.k_proj.bias"},
          {"b_v_proj", {keys}, Role::optional_weight, "self_attn.v_proj.bias"},
          {"b_o_proj", {shape.width}, Role::optional_weight, "self_attn.o_proj.bias"},
          {"x_input", state},
          {"x_normed", state},
          {"q_normed", q},
          {"k_normed", k},
          {"cos", table},
          {"sin", table},
          {"q_roped", q},
          {"k_roped", k},
          {"attn_out", {shape.tokens, queries}},
          {"final_out", state}};
}

RawFolder::RawFolder(const std::filesystem::path& folder, Need need) : shape_(RawShape::read(folder)) {
  std::vector<std::string> needed;
  for (const RawFile& file : raw_files(shape_)) {
    const std::filesystem::path path = folder / (file.name + ".bin");
    if (!is_listed(path)) {
      if (file.role == RawFile::Role::optional_weight) continue;
      missing_.push_back(path.filename());
      if (need >= (file.role == RawFile::Role::stage ? Need::stages : Need::stages_and_weights))
        needed.push_back(path.filename());
      continue;
    }
    const std::string_view bytes = files_.try_emplace(file.name, path).first->second.bytes();
    const Tensor tensor = tensors_[file.name] = Tensor::dense(bytes.data(), DType::bf16, file.shape);
    if (std::ssize(bytes) != tensor.bytes()) {
      refuse_file("{}: the file has the wrong size: {} bytes, but shape.txt implies {}, for bfloat16 {}{}",
                  path.string(), bytes.size(), tensor.bytes(), file.shape.str(),
                  std::ssize(bytes) == 2 * tensor.bytes() ? "; is it float32?" : "");
    }
  }
  if (need == Need::stages_and_weights && tensors_.contains("w_q_norm") != tensors_.contains("w_k_norm"))
    needed.emplace_back(tensors_.contains("w_q_norm") ? "w_k_norm.bin" : "w_q_norm.bin");
  if (!needed.empty()) {
    refuse_file("{}: {} {} missing; to go by the files that are there, add --partial", folder.string(),
                joined(needed), needed.size() == 1 ? "is" : "are");
  }
  if (is_listed(folder / "token_ids.bin")) read_tokens(folder / "token_ids.bin");
}

void RawFolder::read_tokens(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::vector<int32_t> words(1 + shape_.tokens);
  const size_t bytes = words.size() * sizeof(int32_t);
  if (file.bytes().size() != bytes) {
    refuse_file(
        "{}: the file has the wrong size: {} bytes, but shape.txt implies {}, for an int32 count and {} ids",
        path.string(), file.bytes().size(), bytes, shape_.tokens);
  }
  std::memcpy(words.data(), file.bytes().data(), bytes);
  if (words[0] != shape_.tokens)
    refuse_file("{}: it counts {} tokens, but shape.txt has S={}", path.string(), words[0], shape_.tokens);
  tokens_.assign(words.begin() + 1, words.end());
}

}  // namespace farspan
