#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "farspan/engine.h"

namespace farspan {

// A sequence of tokens that no other stored one continues.
struct CachedPrefix {
  int64_t tokens = 0;
  double last_used = 0;  // seconds since 1970
};

// What a kv_dir holds under one key. Damaged files, and those of another format version, have an empty one.
struct CachedModel {
  std::string key;
  std::string label;
  int64_t files = 0;
  int64_t bytes = 0;
  int64_t tokens = 0;                  // shared ones count once
  std::vector<CachedPrefix> prefixes;  // the latest first
  bool outdated = false;  // an earlier release wrote it, and no engine uses it until it is refreshed
};

// A long prefix under one key, with the short branches that are questions about it.
struct CachedDocument {
  std::string id;  // One that is not kept has the same id under every key.
  bool kept = false;
  std::string key;
  std::string model_path;     // This is empty if the folder does not say.
  int64_t tokens = 0;         // in whole pages; of one that is not kept, those of its longest branch
  int64_t stored_tokens = 0;  // These are fewer while a kept one is unfinished.
  int64_t bytes = 0;          // Pages that kept documents share count for each.
  double last_used = 0;       // seconds since 1970
  // Of one that is not kept: some tokens from the page where it parts from all others.
  std::vector<Token> first_tokens;
};

struct ClearedCache {
  int64_t files = 0;
  int64_t bytes = 0;
  int64_t files_kept = 0;  // a running request reads these
};

enum class KeptDocuments : uint8_t { stay, go };

// These throw FileError if `kv_dir` is no folder. They touch only what Farspan wrote, and engines may be
// running.
std::vector<CachedModel> list_cache(const std::filesystem::path& kv_dir);
// The latest comes first.
std::vector<CachedDocument> list_documents(const std::filesystem::path& kv_dir);
ClearedCache clear_cache(const std::filesystem::path& kv_dir, KeptDocuments kept = KeptDocuments::stay);
// Removes a document, all that holds a stretch of one of `texts` under any key, and all that follows those.
// Pages that another document keeps stay. While `files_kept` is not 0 the document is still listed, and
// another call goes on.
ClearedCache remove_document(const std::filesystem::path& kv_dir, const std::string& id,
                             std::span<const std::vector<Token>> texts = {});

struct RefreshedCache {
  int64_t tokens = 0;  // tokens with new entries; shared ones count once
  int64_t files_removed = 0;
  int64_t bytes_removed = 0;
  bool interrupted = false;
  std::vector<std::string> failures;  // one for each prefix that could not be computed, and is left
  std::vector<CachedModel> others;    // all that the folder holds afterwards under other keys
};

// It is called with the number of tokens that are done, and their total.
using RefreshProgress = std::function<void(int64_t, int64_t)>;

// Computes again what an engine of an earlier release, with this model and these options, stored in
// `options.kv_dir`. An old entry is removed once its new one is on the disk, and nothing else is. If there is
// no room for that, it throws FileError. However it ends, another call goes on from there.
RefreshedCache refresh_cache(const std::filesystem::path& folder, EngineOptions options,
                             const RefreshProgress& progress = {}, const Interrupt& interrupt = {});

}  // namespace farspan
