#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "farspan/engine.h"

namespace farspan {

// The hooks of an engine. Its methods are thread-safe, also from within a hook.
class Hooks {
 public:
  struct Entry {
    std::set<std::string, std::less<>> taps;
    Hook hook;
    std::atomic<bool> removed = false;
  };
  using List = std::vector<std::shared_ptr<const Entry>>;

  HookId add(std::span<const std::string> taps, Hook hook) {
    auto entry = std::make_shared<Entry>();
    entry->taps.insert(taps.begin(), taps.end());
    entry->hook = std::move(hook);
    const std::scoped_lock lock(mutex_);
    entries_.emplace(next_id_, std::move(entry));
    return next_id_++;
  }

  void remove(HookId id) {
    Entries::node_type node;  // This is freed after the mutex is unlocked.
    const std::scoped_lock lock(mutex_);
    node = entries_.extract(id);
    if (node) node.mapped()->removed = true;
  }

  // Returns the hooks, oldest first.
  List list() const {
    const std::scoped_lock lock(mutex_);
    List list;
    for (const auto& [id, entry] : entries_) list.push_back(entry);
    return list;
  }

 private:
  using Entries = std::map<HookId, std::shared_ptr<Entry>>;

  mutable std::mutex mutex_;
  Entries entries_;
  HookId next_id_ = 0;
};

}  // namespace farspan
