#include "support/tiny_checkpoint.h"

#include <cstdlib>
#include <fstream>
#include <random>
#include <string>

#include "core/dtype.h"
#include "core/error.h"
#include "formats/numbers.h"
#include "formats/weight.h"

namespace farspan {
namespace {

// The standard fixes what std::mt19937 yields, but not what a distribution makes of it, so none is used.
class WeightFile {
 public:
  // `format` is bf16, e4m3 or e2m1x2.
  void add_matrix(const std::string& name, int64_t outputs, int64_t inputs, DType format = DType::bf16) {
    const Shape shape{outputs, inputs / values_per_element(format)};
    if (format == DType::bf16) return add_floats(name + ".weight", shape, 0, inputs > 128 ? 0.125F : 0.25F);
    const bool fp8 = format == DType::e4m3;
    // No FP8 code is a NaN.
    add<uint8_t>(name + ".weight", fp8 ? "F8_E4M3" : "I8", shape,
                 [&] { return random_() & (fp8 ? 0xFE : 0xFF); });
    add<uint8_t>(name + ".scale", "F8_E8M0", Weight::scales_shape(format, outputs, inputs),
                 [&] { return (fp8 ? 117 : 121) + random_() % 2; });
  }
  void add_norm(const std::string& name, int64_t width) { add_floats(name + ".weight", {width}, 1, 0.5F); }
  void add_mlp(const std::string& prefix, const TinyModel& model) {
    add_matrix(prefix + "gate_proj", model.intermediate, model.hidden);
    add_matrix(prefix + "up_proj", model.intermediate, model.hidden);
    add_matrix(prefix + "down_proj", model.hidden, model.intermediate);
  }
  void add_floats(const std::string& name, const Shape& shape, float mean = 0, float reach = 0.5F) {
    add<uint16_t>(name, "BF16", shape,
                  [&] { return to_bf16(mean + reach * (static_cast<float>(random_() >> 16) / 32768 - 1)); });
  }
  void add_indices(const std::string& name, const Shape& shape, int64_t count) {
    add<int64_t>(name, "I64", shape, [&] { return random_() % count; });
  }

  std::string safetensors() const { return safetensors_bytes("{" + entries_ + "}", data_); }

 private:
  template <class Element, class Draw>
  void add(const std::string& name, const char* dtype, const Shape& shape, const Draw& draw) {
    const size_t start = data_.size();
    for (int64_t left = shape.elements(); left > 0; --left) {
      const auto element = static_cast<Element>(draw());
      data_.append(reinterpret_cast<const char*>(&element), sizeof(element));
    }
    entries_ += text(R"({}"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                     entries_.empty() ? "" : ",", name, dtype, shape.str(), start, data_.size());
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

// What the DeepSeek models have in common.
constexpr int64_t kHeads = 4;
constexpr int64_t kQueryRank = 24;
constexpr int64_t kRopeWidth = 8;
constexpr int64_t kIndexWidth = 32;
constexpr int64_t kExperts = 6;
constexpr int64_t kExpertWidth = 40;

std::string deepseek_config(const std::string& own_keys, int64_t hidden) {
  return text(R"({{{}, "vocab_size": {}, "hidden_size": {}, "num_attention_heads": {}, "q_lora_rank": {}, )"
              R"("qk_rope_head_dim": {}, "n_routed_experts": {}, "moe_intermediate_size": {}, )"
              R"("num_experts_per_tok": 2, "max_position_embeddings": 65536, "rope_theta": 65536.0}})",
              own_keys, kTinyVocabulary, hidden, kHeads, kQueryRank, kRopeWidth, kExperts, kExpertWidth);
}

std::string indexer_keys() {
  return text(R"("index_n_heads": {}, "index_head_dim": {}, "index_topk": 24)", kHeads, kIndexWidth);
}

// A dense layer, then one with experts.
void write_v3(const ScratchFolder& folder, bool has_indexer) {
  constexpr TinyModel kMlp{.intermediate = kExpertWidth};
  constexpr int64_t kHidden = kMlp.hidden;
  constexpr int64_t kLatent = 32;
  constexpr int64_t kHeadWidth = 12;  // of a value, and of a key without RoPE
  const std::string keys = text(
      R"("model_type": {0}, "num_hidden_layers": 2, "first_k_dense_replace": 1, "intermediate_size": {1}, )"
      R"("kv_lora_rank": {2}, "qk_nope_head_dim": {3}, "v_head_dim": {3}, "n_group": 3, "topk_group": 2)",
      has_indexer ? R"("deepseek_v32", )" + indexer_keys() : R"("deepseek_v3")", kExpertWidth, kLatent,
      kHeadWidth);
  folder.write("config.json", deepseek_config(keys, kHidden));

  WeightFile file;
  file.add_matrix("model.embed_tokens", kTinyVocabulary, kHidden);
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    const std::string attention = layer + "self_attn.";
    file.add_norm(layer + "input_layernorm", kHidden);
    file.add_matrix(attention + "q_a_proj", kQueryRank, kHidden);
    file.add_norm(attention + "q_a_layernorm", kQueryRank);
    file.add_matrix(attention + "q_b_proj", kHeads * (kHeadWidth + kRopeWidth), kQueryRank);
    file.add_matrix(attention + "kv_a_proj_with_mqa", kLatent + kRopeWidth, kHidden);
    file.add_norm(attention + "kv_a_layernorm", kLatent);
    file.add_matrix(attention + "kv_b_proj", kHeads * 2 * kHeadWidth, kLatent);
    file.add_matrix(attention + "o_proj", kHidden, kHeads * kHeadWidth);
    file.add_norm(layer + "post_attention_layernorm", kHidden);
    if (!has_indexer) continue;
    file.add_matrix(attention + "indexer.wq_b", kHeads * kIndexWidth, kQueryRank);
    file.add_matrix(attention + "indexer.wk", kIndexWidth, kHidden);
    file.add_matrix(attention + "indexer.weights_proj", kHeads, kHidden);
    file.add_norm(attention + "indexer.k_norm", kIndexWidth);
    file.add_floats(attention + "indexer.k_norm.bias", {kIndexWidth});
  }
  file.add_mlp("model.layers.0.mlp.", kMlp);
  file.add_matrix("model.layers.1.mlp.gate", kExperts, kHidden);
  file.add_floats("model.layers.1.mlp.gate.e_score_correction_bias", {kExperts}, 0, 0.125F);
  file.add_mlp("model.layers.1.mlp.shared_experts.", kMlp);
  for (int64_t i = 0; i < kExperts; ++i) file.add_mlp(text("model.layers.1.mlp.experts.{}.", i), kMlp);
  file.add_norm("model.norm", kHidden);
  file.add_matrix("lm_head", kTinyVocabulary, kHidden);
  folder.write("model.safetensors", file.safetensors());
}

// The tensors have DeepSeek's names. The first layer routes by token.
void write_v4(const ScratchFolder& folder, bool quantised) {
  constexpr int64_t kStreams = 2;
  constexpr int64_t kHeadWidth = 32;
  constexpr int64_t kOutputRank = 12;  // of each of two groups
  const int64_t hidden = quantised ? kE4m3Tile + 16 : 48;
  const DType linear = quantised ? DType::e4m3 : DType::bf16;
  const std::string keys = text(
      R"("model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "head_dim": {}, )"
      R"("sliding_window": 128, "compress_rope_theta": 4096.0, "o_groups": 2, "o_lora_rank": {}, "hc_mult": {}, )"
      R"("hc_sinkhorn_iters": 3, "num_hash_layers": 1, "swiglu_limit": 2.0, {}{})",
      kHeadWidth, kOutputRank, kStreams, indexer_keys(),
      quantised ? R"(, "expert_dtype": "fp4", )"
                  R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})"
                : "");
  folder.write("config.json", deepseek_config(keys, hidden));

  WeightFile file;
  const auto add_connection = [&](const std::string& prefix, int64_t outputs, int64_t scales) {
    file.add_floats(prefix + "fn", {outputs, kStreams * hidden}, 0, 0.125F);
    file.add_floats(prefix + "base", {outputs});
    file.add_floats(prefix + "scale", {scales}, 1);
  };
  const auto add_compressor = [&](const std::string& prefix, int64_t ratio, int64_t width) {
    const int64_t part = ratio == 4 ? 2 * width : width;
    for (const char* name : {"wkv", "wgate"}) file.add_matrix(prefix + name, part, hidden);
    file.add_floats(prefix + "ape", {ratio, part});
    file.add_norm(prefix + "norm", width);
  };
  const auto add_expert = [&](const std::string& prefix, DType format) {
    for (const char* name : {"w1", "w3"}) file.add_matrix(prefix + name, kExpertWidth, hidden, format);
    file.add_matrix(prefix + "w2", hidden, kExpertWidth, format);
  };
  file.add_matrix("embed", kTinyVocabulary, hidden);
  for (const std::string layer : {"layers.0.", "layers.1.", "layers.2."}) {
    for (const char* block : {"attn", "ffn"}) {
      add_connection(text("{}hc_{}_", layer, block), kStreams * (kStreams + 2), 3);
      file.add_norm(text("{}{}_norm", layer, block), hidden);
    }
    file.add_matrix(layer + "attn.wq_a", kQueryRank, hidden, linear);
    file.add_norm(layer + "attn.q_norm", kQueryRank);
    file.add_matrix(layer + "attn.wq_b", kHeads * kHeadWidth, kQueryRank, linear);
    file.add_matrix(layer + "attn.wkv", kHeadWidth, hidden, linear);
    file.add_norm(layer + "attn.kv_norm", kHeadWidth);
    file.add_floats(layer + "attn.attn_sink", {kHeads});
    file.add_matrix(layer + "attn.wo_a", 2 * kOutputRank, kHeads * kHeadWidth / 2, linear);
    file.add_matrix(layer + "attn.wo_b", hidden, 2 * kOutputRank, linear);
    file.add_matrix(layer + "ffn.gate", kExperts, hidden);
    add_expert(layer + "ffn.shared_experts.", linear);
    for (int64_t i = 0; i < kExperts; ++i)
      add_expert(text("{}ffn.experts.{}.", layer, i), quantised ? DType::e2m1x2 : DType::bf16);
  }
  file.add_indices("layers.0.ffn.gate.tid2eid", {kTinyVocabulary, 2}, kExperts);
  for (const char* name : {"layers.1.ffn.gate.bias", "layers.2.ffn.gate.bias"})
    file.add_floats(name, {kExperts}, 0, 0.125F);
  add_compressor("layers.1.attn.compressor.", 4, kHeadWidth);
  add_compressor("layers.1.attn.indexer.compressor.", 4, kIndexWidth);
  file.add_matrix("layers.1.attn.indexer.wq_b", kHeads * kIndexWidth, kQueryRank, linear);
  file.add_matrix("layers.1.attn.indexer.weights_proj", kHeads, hidden);
  add_compressor("layers.2.attn.compressor.", 128, kHeadWidth);
  add_connection("hc_head_", kStreams, 1);
  file.add_norm("norm", hidden);
  file.add_matrix("head", kTinyVocabulary, hidden);
  folder.write("model.safetensors", file.safetensors());
}

// Linear attention, full attention, and linear attention again. Heads remember for up to a thousand tokens.
void write_qwen3_5(const ScratchFolder& folder) {
  constexpr TinyModel kShape;
  constexpr int64_t kHidden = kShape.hidden;
  constexpr int64_t kValueHeads = 4;
  constexpr int64_t kValues = kValueHeads * 32;
  constexpr int64_t kChannels = 64 + kValues;
  folder.write("config.json", R"({"model_type": "qwen3_5_text", "vocab_size": 101, "num_hidden_layers": 3,
      "hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2,
      "head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
      "linear_key_head_dim": 16, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4,
      "max_position_embeddings": 65536, "rope_theta": 65536.0})");

  WeightFile file;
  file.add_matrix("model.embed_tokens", kTinyVocabulary, kHidden);
  for (const std::string layer : {"model.layers.0.", "model.layers.1.", "model.layers.2."}) {
    for (const char* norm : {"input_layernorm.weight", "post_attention_layernorm.weight"})
      file.add_floats(layer + norm, {kHidden});
    file.add_mlp(layer + "mlp.", kShape);
  }
  for (const std::string layer : {"model.layers.0.linear_attn.", "model.layers.2.linear_attn."}) {
    file.add_matrix(layer + "in_proj_qkv", kChannels, kHidden);
    file.add_matrix(layer + "in_proj_z", kValues, kHidden);
    for (const char* gate : {"in_proj_b", "in_proj_a"}) file.add_matrix(layer + gate, kValueHeads, kHidden);
    file.add_floats(layer + "conv1d.weight", {kChannels, 1, 4});
    file.add_floats(layer + "A_log", {kValueHeads}, -1.5F, 2);
    file.add_floats(layer + "dt_bias", {kValueHeads}, -4, 1);
    file.add_norm(layer + "norm", kValues / kValueHeads);
    file.add_matrix(layer + "out_proj", kHidden, kValues);
  }
  const std::string attention = "model.layers.1.self_attn.";
  file.add_matrix(attention + "q_proj", 2 * kShape.heads * kShape.head_dim, kHidden);
  for (const char* name : {"k_proj", "v_proj"})
    file.add_matrix(attention + name, kShape.kv_heads * kShape.head_dim, kHidden);
  file.add_matrix(attention + "o_proj", kHidden, kShape.heads * kShape.head_dim);
  for (const char* norm : {"q_norm.weight", "k_norm.weight"})
    file.add_floats(attention + norm, {kShape.head_dim});
  file.add_floats("model.norm.weight", {kHidden});
  file.add_matrix("lm_head", kTinyVocabulary, kHidden);
  folder.write("model.safetensors", file.safetensors());
}

void write_qwen3(const ScratchFolder& folder, const TinyModel& model) {
  folder.write("config.json", config_of(model));
  folder.write("model.safetensors", weights_of(model));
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

TinyCheckpoint::TinyCheckpoint(const TinyModel& model) { write_qwen3(*this, model); }

TinyCheckpoint::TinyCheckpoint(Family family) {
  if (family == Family::qwen3 || family == Family::qwen3_moe) {
    write_qwen3(*this, {.experts = family == Family::qwen3 ? 0 : kExperts});
  } else if (family == Family::deepseek_v3 || family == Family::deepseek_v32) {
    write_v3(*this, family == Family::deepseek_v32);
  } else if (family == Family::qwen3_5) {
    write_qwen3_5(*this);
  } else {
    write_v4(*this, family == Family::deepseek_v4_quantised);
  }
}

std::filesystem::path hub_snapshot(const std::filesystem::path& model, const std::filesystem::path& hub,
                                   const std::filesystem::path& blob) {
  std::filesystem::path snapshot = hub / "snapshots" / "commit";
  std::filesystem::create_directories(snapshot);
  std::filesystem::create_directories((hub / blob).parent_path());
  std::filesystem::copy(model / "config.json", snapshot);
  std::filesystem::copy(model / "model.safetensors", hub / blob);
  std::filesystem::create_symlink("../.." / blob, snapshot / "model.safetensors");
  return snapshot;
}

std::vector<int32_t> tiny_tokens(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kTinyVocabulary);
  return tokens;
}

}  // namespace farspan
