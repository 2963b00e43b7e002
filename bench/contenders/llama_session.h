#pragma once

// A model and its context, the same on llama.cpp's library and, with IK_LLAMA defined, on ik_llama.cpp's.

#include <llama.h>

#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace farspan::bench {

inline void check(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what + " failed");
}

// From arguments of the form NAME=VALUE.
class Options {
 public:
  explicit Options(std::span<char*> arguments) {
    for (const std::string argument : arguments)
      values_[argument.substr(0, argument.find('='))] = argument.substr(argument.find('=') + 1);
  }

  const std::string& text(const std::string& name) const {
    check(values_.contains(name), "finding the option " + name);
    return values_.at(name);
  }
  int number(const std::string& name) const { return std::stoi(text(name)); }
  bool on(const std::string& name) const { return values_.contains(name) && text(name) == "on"; }
  bool off(const std::string& name) const { return values_.contains(name) && text(name) == "off"; }

  ggml_type cache_type() const {
    for (int i = 0; i < GGML_TYPE_COUNT; ++i) {
      const char* name = ggml_type_name(static_cast<ggml_type>(i));
      if (name != nullptr && name == text("cache")) return static_cast<ggml_type>(i);
    }
    throw std::runtime_error("no such type of cache: " + text("cache"));
  }

 private:
  std::map<std::string, std::string> values_;
};

struct Row {
  llama_token token;
  int position;
  int sequence;
  bool wants_logits;
};

struct CacheShape {
  int tokens;  // of all sequences
  int sequences = 1;
  bool unified = true;  // ik_llama.cpp has no other kind
};

class Session {
 public:
  Session(const Options& options, const CacheShape& cache) {
    llama_model_params model = llama_model_default_params();
    llama_context_params context = llama_context_default_params();
    context.n_ctx = context.n_batch = cache.tokens;
    context.n_ubatch = options.number("batch");
    context.n_seq_max = cache.sequences;
    context.n_threads = context.n_threads_batch = options.number("threads");
    context.type_k = context.type_v = options.cache_type();
#ifdef IK_LLAMA
    model.n_gpu_layers = 0;
    model.repack_tensors = options.on("repack");
    model.merge_qkv = model.merge_up_gate_exps = options.on("merge");
    context.rope_cache = options.on("rope cache");
    model.flash_attn = context.flash_attn = options.on("flash attention");
    if (context.type_v == GGML_TYPE_Q8_KV) context.type_v = GGML_TYPE_Q8_0;  // it works only for keys
    context.attn_max_batch = 0;                                              // as in its llama-bench
#else
    ggml_backend_load_all();
    static ggml_backend_dev_t no_devices[] = {nullptr};
    model.devices = no_devices;
    model.use_extra_bufts = !options.off("repack");
    context.kv_unified = cache.unified;
    context.flash_attn_type =
        options.on("flash attention") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#endif
    llama_backend_init();
    model_ = llama_model_load_from_file(options.text("model").c_str(), model);
    check(model_ != nullptr, "loading the model");
    context_ = llama_init_from_model(model_, context);
    check(context_ != nullptr, "making a context");
  }

  void compute(std::span<const Row> rows) {
    llama_batch batch = llama_batch_init(static_cast<int>(rows.size()), 0, 1);
    for (const Row& row : rows) {
      const int i = batch.n_tokens++;
      batch.token[i] = row.token;
      batch.pos[i] = row.position;
      batch.n_seq_id[i] = 1;
      batch.seq_id[i][0] = row.sequence;
      batch.logits[i] = row.wants_logits;
    }
    check(llama_decode(context_, batch) == 0, "decoding");
    llama_synchronize(context_);
    llama_batch_free(batch);
  }

  // Of a row of the last `compute`.
  std::span<const float> logits(int row) const {
    return {llama_get_logits_ith(context_, row), static_cast<size_t>(vocabulary())};
  }

  int vocabulary() const { return llama_vocab_n_tokens(llama_model_get_vocab(model_)); }

  std::vector<uint8_t> save(int sequence) const {
    std::vector<uint8_t> state(saved_size(sequence));
    check(with_flags(llama_state_seq_get_data, state.data(), state.size(), sequence) > 0, "saving rows");
    return state;
  }
  size_t saved_size(int sequence) const { return with_flags(llama_state_seq_get_size, sequence); }
  void restore(std::span<const uint8_t> state, int sequence) {
    check(with_flags(llama_state_seq_set_data, state.data(), state.size(), sequence) > 0, "restoring rows");
  }

#ifdef IK_LLAMA
  void share(int from, int to, int count) { llama_kv_cache_seq_cp(context_, from, to, 0, count); }
  void truncate(int sequence, int length) { llama_kv_cache_seq_rm(context_, sequence, length, -1); }
#else
  void share(int from, int to, int count) {
    llama_memory_seq_cp(llama_get_memory(context_), from, to, 0, count);
  }
  void truncate(int sequence, int length) {
    llama_memory_seq_rm(llama_get_memory(context_), sequence, length, -1);
  }
#endif

 private:
  template <typename Function, typename... Arguments>
  size_t with_flags(Function function, Arguments... arguments) const {
#ifdef IK_LLAMA
    return function(context_, arguments..., 0);
#else
    return function(context_, arguments...);
#endif
  }

  // Both last until the process ends.
  llama_model* model_;
  llama_context* context_;
};

}  // namespace farspan::bench
