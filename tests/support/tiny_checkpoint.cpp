#include "support/tiny_checkpoint.h"

#include <cstdlib>
#include <fstream>
#include <random>
#include <string>

#include "core/error.h"
#include "core/numbers.h"

namespace farspan {
namespace {

// The standard fixes what std::mt19937 yields, but not what a distribution makes of it, so none is used.
class WeightFile {
 public:
  void add_matrix(const std::string& name, int64_t outputs, int64_t inputs) {
    add(name, text("[{},{}]", outputs, inputs), outputs * inputs, 0, inputs > 128 ? 0.125F : 0.25F);
  }
  void add_norm(const std::string& name, int64_t width) { add(name, text("[{}]", width), width, 1, 0.5F); }
  void add_mlp(const std::string& prefix, const TinyModel& model) {
    add_matrix(prefix + "gate_proj", model.intermediate, model.hidden);
    add_matrix(prefix + "up_proj", model.intermediate, model.hidden);
    add_matrix(prefix + "down_proj", model.hidden, model.intermediate);
  }

  std::string safetensors() const { return safetensors_bytes("{" + entries_ + "}", data_); }

 private:
  void add(const std::string& name, const std::string& shape, int64_t count, float mean, float reach) {
    entries_ += text(R"({}"{}.weight":{{"dtype":"BF16","shape":{},"data_offsets":[{},{}]}})",
                     entries_.empty() ? "" : ",", name, shape, data_.size(), data_.size() + 2 * count);
    for (int64_t i = 0; i < count; ++i) {
      const uint16_t bits = to_bf16(mean + reach * (static_cast<float>(random_() >> 16) / 32768 - 1));
      data_.append(reinterpret_cast<const char*>(&bits), sizeof(bits));
    }
  }

  std::mt19937 random_;
  std::string entries_;
  std::string data_;
};

std::string weights_of(const TinyModel& model) {
  WeightFile file;
  file.add_matrix("model.embed_tokens", kTinyVocabulary, model.hidden);
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const std::string prefix = text("model.layers.{}.", layer);
    file.add_norm(prefix + "input_layernorm", model.hidden);
    file.add_matrix(prefix + "self_attn.q_proj", model.heads * model.head_dim, model.hidden);
    file.add_matrix(prefix + "self_attn.k_proj", model.kv_heads * model.head_dim, model.hidden);
    file.add_matrix(prefix + "self_attn.v_proj", model.kv_heads * model.head_dim, model.hidden);
    file.add_matrix(prefix + "self_attn.o_proj", model.hidden, model.heads * model.head_dim);
    file.add_norm(prefix + "self_attn.q_norm", model.head_dim);
    file.add_norm(prefix + "self_attn.k_norm", model.head_dim);
    file.add_norm(prefix + "post_attention_layernorm", model.hidden);
    if (model.experts == 0) {
      file.add_mlp(prefix + "mlp.", model);
      continue;
    }
    file.add_matrix(prefix + "mlp.gate", model.experts, model.hidden);
    for (int64_t i = 0; i < model.experts; ++i) file.add_mlp(text("{}mlp.experts.{}.", prefix, i), model);
  }
  file.add_norm("model.norm", model.hidden);
  file.add_matrix("lm_head", kTinyVocabulary, model.hidden);
  return file.safetensors();
}

// With this theta and a head of up to 32 channels, RoPE's frequencies are powers of two, which no libm
// rounds.
std::string config_of(const TinyModel& model) {
  const std::string family =
      model.experts == 0 ? R"("model_type": "qwen3")"
                         : text(R"("model_type": "qwen3_moe", "num_experts": {}, "num_experts_per_tok": 3, )"
                                R"("moe_intermediate_size": {}, "norm_topk_prob": true)",
                                model.experts, model.intermediate);
  return text(
      R"({{{}, "vocab_size": {}, "num_hidden_layers": {}, "hidden_size": {}, "num_attention_heads": {}, )"
      R"("num_key_value_heads": {}, "head_dim": {}, "intermediate_size": {}, "max_position_embeddings": {}, )"
      R"("rope_theta": 65536.0, "rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": false}})",
      family, kTinyVocabulary, model.layers, model.hidden, model.heads, model.kv_heads, model.head_dim,
      model.intermediate, model.max_positions);
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "farspan-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) refuse_file("cannot make {}", name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() { std::filesystem::remove_all(path_); }

void ScratchFolder::write(const std::filesystem::path& name, std::string_view contents) const {
  const std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::filesystem::remove(file);  // ext4 waits for the disk when a file is overwritten
  if (!(std::ofstream(file, std::ios::binary) << contents << std::flush)) {
    refuse_file("cannot write {}", file.string());
  }
}

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(header).append(data);
}

TinyCheckpoint::TinyCheckpoint(const TinyModel& model) {
  write("config.json", config_of(model));
  write("model.safetensors", weights_of(model));
}

std::vector<int32_t> tiny_tokens(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kTinyVocabulary);
  return tokens;
}

}  // namespace farspan
