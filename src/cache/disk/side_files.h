#pragma once

// The small files that lie in subfolders of a cache folder, beside its entries. docs/tiers.md describes them.
// Each is replaced whole. A damaged one, or one of another version, reads as absent. Other faults are
// std::system_error.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cache/disk/folder.h"

namespace farspan {

// The entries of one document under one key, which no process evicts. They need not exist yet.
struct Keep {
  static std::vector<Keep> read_all(const Folder& folder);
  // Returns once the disk has it.
  void write(const Folder& folder) const;
  void remove(const Folder& folder) const;
  std::optional<EntryName> snapshot() const;
  bool operator==(const Keep&) const = default;

  std::string document;  // its id, which is 32 hexadecimal digits
  Digest key;
  int64_t page_bytes = 0;      // the most that a page adds to the folder
  int64_t snapshot_bytes = 0;  // the size of the snapshot after the last page, or 0 if the model needs none
  std::vector<Digest> pages{};
};

bool is_document_id(const std::string& id);
std::set<EntryName> kept_entries(std::span<const Keep> keeps);
// Returns the room that the entries take once all are written. Shared ones count once.
int64_t reserved_bytes(std::span<const Keep> keeps);
// Removes the files of a document, its text included, or without an id those of all. Returns how many.
int64_t remove_document_files(const Folder& folder, const std::optional<std::string>& id);

// What a reader without the model needs to know about the entries of one key.
struct ModelNote {
  // A track's part of one page of a run file.
  struct Section {
    int64_t records = 0;
    int64_t record_bytes = 0;
    bool operator==(const Section&) const = default;
  };

  static std::optional<ModelNote> read(const Folder& folder, const Digest& key);
  static void remove_all(const Folder& folder);
  void write(const Folder& folder, const Digest& key) const;
  bool operator==(const ModelNote&) const = default;

  std::vector<Section> sections{};
  std::string model_path{};
};

}  // namespace farspan
