#pragma once

#include <cstddef>
#include <vector>

#include "cache/disk/folder.h"
#include "farspan/cache_folder.h"

namespace farspan {

constexpr size_t kUnnamedIdDigits = 12;

// Groups the pages of a folder into documents. Throws std::system_error.
std::vector<CachedDocument> documents_in(const Folder& folder);

}  // namespace farspan
