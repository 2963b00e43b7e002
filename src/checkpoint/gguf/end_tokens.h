#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/gguf/file.h"

namespace farspan {

// The ids that end a text, the file's own end-of-text id first. A file has only one of those, so the others
// are known by their text, as in llama.cpp.
std::vector<int64_t> gguf_end_tokens(const GgufFile& file, int64_t vocab_size);

}  // namespace farspan
