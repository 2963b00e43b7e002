#include "checkpoint/gguf/end_tokens.h"

#include <algorithm>
#include <array>
#include <set>

namespace farspan {
namespace {

constexpr int64_t kNormalToken = 1;  // an ordinary token's value in the key token_type

// These count whatever their type, which early files have wrong.
constexpr auto kEndMarkers = std::to_array<std::string_view>(
    {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<|fim_pad|>",
     "<|repo_name|>", "<|file_sep|>", "<｜end▁of▁sentence｜>", "<end_of_turn>", "<end_of_utterance>"});
// These may be ordinary text, as "</s>" is to Qwen.
constexpr auto kEndWords = std::to_array<std::string_view>({"</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"});

// Visits the items of type T of a key under tokenizer.ggml, with their places.
template <class T, class Visit>
void for_each_item(const GgufFile& file, const std::string& key, const Visit& visit) {
  const auto found = file.keys().find("tokenizer.ggml." + key);
  if (found == file.keys().end()) return;
  int64_t index = 0;
  found->second.for_each([&](const GgufValue::Item& item) {
    if (const T* value = std::get_if<T>(&item)) visit(index, *value);
    ++index;
  });
}

}  // namespace

std::vector<int64_t> gguf_end_tokens(const GgufFile& file, int64_t vocab_size) {
  std::vector<int64_t> ids;
  std::set<int64_t> seen;
  // Converters write -1, or its bits, for no token.
  const auto add = [&](int64_t id) {
    if (0 <= id && id < vocab_size && seen.insert(id).second) ids.push_back(id);
  };
  for (const char* key : {"eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id"})
    for_each_item<int64_t>(file, key, [&](int64_t /*index*/, int64_t id) { add(id); });

  std::vector<bool> is_special;
  for_each_item<int64_t>(file, "token_type",
                         [&](int64_t /*id*/, int64_t type) { is_special.push_back(type != kNormalToken); });
  for_each_item<std::string_view>(file, "tokens", [&](int64_t id, std::string_view token) {
    if (!token.starts_with('<') && !token.starts_with('[')) return;
    if (std::ranges::count(kEndMarkers, token) > 0 ||
        (id < std::ssize(is_special) && is_special[id] && std::ranges::count(kEndWords, token) > 0)) {
      add(id);
    }
  });
  return ids;
}

}  // namespace farspan
