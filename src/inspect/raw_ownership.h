#pragma once

// Tells the files that Farspan wrote to a raw folder from a port's dumps, which have the same names.

#include <filesystem>
#include <map>
#include <string>

#include "platform/output_file.h"

namespace farspan {

// Throws FileError if writing a raw folder there would replace or remove a file that Farspan did not write.
void require_replaceable_folder(const std::filesystem::path& folder);

// Records the files, by name, that are about to be committed to a replaceable folder. Those that are there
// stay on record, so a process that is killed between two commits leaves a replaceable folder.
void record_own_files(const std::filesystem::path& folder, const std::map<std::string, OutputFile>& files);

}  // namespace farspan
