#pragma once

// The keys under which earlier releases stored a cache, for `refresh_cache` to find their entries by.
//
// These rules describe files that users have. They call none of the code that decides today's formats,
// layouts and identities, and never change with it. tests/data/kv-0.1.0 holds them to what the release wrote.

#include <filesystem>
#include <string>

#include "checkpoint/checkpoint.h"
#include "core/digest.h"
#include "core/sharding.h"
#include "farspan/engine.h"
#include "models/model.h"

namespace farspan::release_0_1 {

// One rank's part of the weights' identity, which is of the shards that it has needed.
std::string shards_identity(const Checkpoint& checkpoint);

// `processor` is the name of a GPU, "reference", or how an instruction set rounds. `shards` joins the
// identities of all ranks. Of `spec`, only the shapes of the tracks and the formats of the checkpoint are
// read.
Digest cache_key(const std::filesystem::path& folder, const EngineOptions& options, const ModelSpec& spec,
                 const std::string& processor, const Sharding& sharding, const std::string& shards);

}  // namespace farspan::release_0_1
