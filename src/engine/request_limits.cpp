#include "engine/request_limits.h"

#include <algorithm>

#include "core/error.h"
#include "core/integers.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

void check_result_fits(const char* what, int64_t rows, int64_t row_bytes, const char* remedy) {
  const int64_t mebibytes = rows * row_bytes / kMebibyte;
  if (mebibytes == 0) return;  // not worth reading the system's files for
  const int64_t available = available_memory() / kMebibyte;
  require(mebibytes <= available, "{} rows of {} take {} MiB, but {} MiB of memory are available; {}", rows,
          what, mebibytes, available, remedy);
}

}  // namespace

void check_span_starts(const char* name, std::span<const int32_t> starts, int64_t length) {
  require(!starts.empty(), "{} must hold at least one position", name);
  for (size_t i = 0; i < starts.size(); ++i) {
    require(i == 0 ? starts[i] == 0 : starts[i - 1] < starts[i] && starts[i] < length,
            "{} must rise from 0 and lie within the {} tokens, got {} at index {}", name, length, starts[i],
            i);
  }
}

int64_t RequestLimits::check_generation(std::span<const Token> prompt, const SamplingParams& params) const {
  params.validate();
  check_ids("stop_token_ids", params.stop_token_ids);
  check_ids("logprob_token_ids", params.logprob_token_ids);
  check_ids("allowed_token_ids", params.allowed_token_ids);
  for (const std::vector<Token>& word : params.bad_word_ids) check_ids("bad_word_ids", word);
  for (const auto& [token, bias] : params.logit_bias) check_ids("logit_bias", {&token, 1});
  for (const auto& [name, count] : {std::pair{"logprobs", params.logprobs.value_or(0)},
                                    std::pair{"prompt_logprobs", params.prompt_logprobs.value_or(0)}}) {
    require(count <= spec_.vocab_size, "{} must be at most the vocabulary's size, {}, got {}", name,
            spec_.vocab_size, count);
  }
  check_prompt(prompt);

  const int64_t length = std::ssize(prompt);
  const int64_t max_length = plan_.max_model_len + plan_.options.overrun_tokens;
  if (length > plan_.max_model_len || length == max_length) {
    refuse("the prompt has {} tokens, but max_model_len is {}, which must leave room to generate; {}", length,
           plan_.max_model_len, how_to_allow(length + 1));
  }
  const int64_t wanted = params.max_tokens.value_or(std::max<int64_t>(capacity() - length, 1));
  const int64_t generated = std::min(wanted, max_length - length);
  check_capacity(length, generated);
  if (params.prompt_logprobs) {
    const int64_t row_bytes = (*params.prompt_logprobs + 1) * int64_t{sizeof(Logprobs::value_type)};
    check_result_fits("log-probabilities", length - 1, row_bytes, "lower prompt_logprobs");
  }
  check_attention(params, length);
  return generated;
}

void RequestLimits::check_attention(const SamplingParams& params, int64_t length) const {
  const int64_t rows = params.attention_prompt_tokens;
  if (params.attention_starts.empty() && params.attention_heads.empty() && rows == 0) return;
  check_span_starts("attention_starts", params.attention_starts, length);
  require(!params.attention_heads.empty(), "attention_heads must hold at least one head");
  for (const auto& [layer, head] : params.attention_heads) {
    require(0 <= layer && layer < spec_.layers && 0 <= head && head < spec_.heads,
            "attention_heads: the model has {} layers of {} heads, got head {} of layer {}", spec_.layers,
            spec_.heads, head, layer);
  }
  require(0 <= rows && rows < length, "attention_prompt_tokens must be from 0 to {}, got {}", length - 1,
          rows);
  const int64_t width = std::ssize(params.attention_heads) * std::ssize(params.attention_starts);
  check_result_fits("attention", rows + 1, width * int64_t{sizeof(float)}, "ask for fewer heads or spans");
}

int64_t RequestLimits::check_rows(std::span<const Token> tokens, std::optional<int64_t> last,
                                  const char* what, int64_t width) const {
  check_prompt(tokens);
  const int64_t length = std::ssize(tokens);
  const int64_t rows = last.value_or(length);
  require(1 <= rows && rows <= length, "last must be from 1 to the number of tokens, {}, got {}", length,
          rows);
  if (length > plan_.max_model_len) {
    refuse("the prompt has {} tokens, but max_model_len is {}; {}", length, plan_.max_model_len,
           how_to_allow(length));
  }
  check_capacity(length, 0);

  check_result_fits(what, rows, width * int64_t{sizeof(float)}, "ask for fewer with last");
  return rows;
}

void RequestLimits::check_ids(const char* name, std::span<const Token> tokens) const {
  for (size_t i = 0; i < tokens.size(); ++i) {
    require(0 <= tokens[i] && tokens[i] < spec_.vocab_size,
            "{}: a token id must be from 0 to {}, as the vocabulary has {}, got {} at index {}", name,
            spec_.vocab_size - 1, spec_.vocab_size, tokens[i], i);
  }
}

void RequestLimits::check_prompt(std::span<const Token> prompt) const {
  require(!prompt.empty(), "the prompt is empty; it needs at least one token");
  check_ids("prompt", prompt);
}

void RequestLimits::check_capacity(int64_t prompt, int64_t generated) const {
  if (prompt + generated <= capacity()) return;
  refuse(
      "the request needs room for {} tokens ({} in the prompt, {} to generate), but the KV cache holds {}; "
      "{}{}",
      prompt + generated, prompt, generated, capacity(), how_to_hold(prompt + generated),
      prompt < capacity() ? ", or lower max_tokens" : "");
}

std::string RequestLimits::how_to_hold(int64_t tokens) const {
  const int64_t pages = ceil_div(tokens, cache_.page_tokens);
  const auto set = [](const char* option, int64_t bytes) {
    return text("set {} to at least {} bytes ({}MiB)", option, bytes, ceil_div(bytes, kMebibyte));
  };
  if (plan_.options.on_gpu() && !plan_.options.offloads()) {
    return text(
        "set enable_cpu_offload, or make room on the GPU for {} pages ({}MiB) with gpu_memory_utilization, "
        "num_gpu_blocks or kv_memory",
        pages, ceil_div(plan_.layout.budget_for(pages, cache_), kMebibyte));
  }
  if (disk_ == nullptr) {
    const int64_t snapshot = cache_.state.max_snapshots > 0 ? plan_.layout.slot_bytes : 0;
    return text("{}{}, or kv_dir to a folder for the rest",
                set("kv_memory", plan_.layout.budget_for(pages, cache_)),
                snapshot > 0 ? text(", with {}MiB more for each snapshot that lets a later turn reuse it",
                                    ceil_div(snapshot, kMebibyte))
                             : "");
  }
  if (!disk_->why_unwritable().empty()) {
    return text("{} cannot be written to ({}), so choose another kv_dir or raise kv_memory",
                disk_->folder().path().string(), disk_->why_unwritable());
  }
  const int64_t bytes = (pages + kExtentPages) * disk_->stored_page_bytes() + disk_->kept_bytes();
  if (bytes > disk_->folder().room()) {
    return text("it takes {} bytes, and the disk of {} has {}, so free some or choose another kv_dir", bytes,
                disk_->folder().path().string(), disk_->folder().room());
  }
  return text("{} in place of {}", set("kv_disk", bytes), disk_->folder().cap());
}

std::string RequestLimits::how_to_allow(int64_t length) const {
  if (length <= spec_.max_positions) {
    return text("raise max_model_len, up to the model's {}", spec_.max_positions);
  }
  return text("{}extend the model's length of {} with hf_overrides={}",
              plan_.max_model_len < spec_.max_positions ? "raise max_model_len and " : "",
              spec_.max_positions, spec_.overrides_for(length));
}

}  // namespace farspan
