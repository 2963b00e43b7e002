// Times llama.cpp's decode as `llama-bench -d` does, but fills the cache with copies of one short prompt's
// rows. A step costs the same, and a build without AVX is spared many minutes of prefill.
// llama_cpp.py compiles this against the installed llama.h.
//
//   llama_deep_decode GGUF THREADS FLASH_ATTENTION CACHE_TYPE DEPTH TOKENS REPEATS

#include <llama.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

constexpr int kBlock = 32;

void check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "llama_deep_decode: %s failed\n", what);
  std::exit(1);
}

void decode(llama_context* context, int count) {
  std::vector<llama_token> tokens(count);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  for (llama_token& token : tokens) token = std::rand() % vocabulary;
  check(llama_decode(context, llama_batch_get_one(tokens.data(), count)) == 0, "decoding");
  llama_synchronize(context);
}

// Sequence 0 gets `depth` cells of its own, all at positions below kBlock and so visible to what follows.
void fill(llama_context* context, int depth) {
  decode(context, kBlock);
  std::vector<uint8_t> block(llama_state_seq_get_size(context, 0));
  llama_state_seq_get_data(context, block.data(), block.size(), 0);
  llama_memory_t memory = llama_get_memory(context);
  for (int filled = kBlock; filled < depth; filled += kBlock) {
    check(llama_state_seq_set_data(context, block.data(), block.size(), 1) > 0, "copying rows");
    llama_memory_seq_cp(memory, 1, 0, 0, std::min(kBlock, depth - filled));
    llama_memory_seq_rm(memory, 1, -1, -1);
  }
  const size_t cells = llama_state_seq_get_size(context, 0) * kBlock / block.size();
  check(cells > 0.98 * depth && cells < 1.02 * depth, "filling the cache");
}

}  // namespace

int main(int argc, char** argv) {
  check(argc == 8, "reading the arguments");
  const int depth = std::stoi(argv[5]);
  const int tokens = std::stoi(argv[6]);
  const int repeats = std::stoi(argv[7]);

  ggml_backend_load_all();
  llama_backend_init();
  ggml_backend_dev_t no_devices[] = {nullptr};
  llama_model_params model_params = llama_model_default_params();
  model_params.devices = no_devices;
  llama_model* model = llama_model_load_from_file(argv[1], model_params);
  check(model != nullptr, "loading the model");

  llama_context_params params = llama_context_default_params();
  params.n_ctx = depth + std::max(tokens, kBlock);
  params.n_seq_max = 2;
  params.kv_unified = true;
  params.n_threads = params.n_threads_batch = std::stoi(argv[2]);
  params.flash_attn_type =
      std::stoi(argv[3]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.type_k = params.type_v = std::string(argv[4]) == "bf16" ? GGML_TYPE_BF16 : GGML_TYPE_F16;
  llama_context* context = llama_init_from_model(model, params);
  check(context != nullptr, "making a context");
  fill(context, depth);

  decode(context, 1);  // to warm up
  std::string samples;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    llama_memory_seq_rm(llama_get_memory(context), 0, kBlock, -1);
    const auto begin = std::chrono::steady_clock::now();
    for (int token = 0; token < tokens; ++token) decode(context, 1);
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - begin;
    samples += (repeat ? ", " : "") + std::to_string(time.count());
  }
  std::printf("{\"samples_ns\": [%s]}\n", samples.c_str());
  llama_free(context);
  llama_model_free(model);
}
