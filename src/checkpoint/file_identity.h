#pragma once

#include <filesystem>
#include <string>

namespace farspan {

// What the file system says of an open file, which changes when the contents do. A blob in the hub's cache is
// known by its hash, and so on any disk, unless it was written to after it was downloaded.
std::string file_identity(const std::filesystem::path& path, int descriptor);

}  // namespace farspan
