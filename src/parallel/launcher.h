#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace farspan {

// The mpirun or srun that runs the ranks, and ends them all if one dies. One thread at a time may call in.
class Launcher {
 public:
  // Runs `COMMAND -n RANKS farspan-worker SOCKET`. With no command, mpirun starts them on this host.
  Launcher(std::span<const std::string> command, int64_t ranks, const std::string& socket);
  ~Launcher() { stop({}); }
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  bool is_running();
  // Returns when it has ended, by itself within `timeout`, or else by a signal.
  void stop(std::chrono::milliseconds timeout);
  // The end of what it and the ranks have printed.
  std::string last_output() const;

 private:
  bool ends_within(std::chrono::milliseconds timeout);
  void remove_folder();

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> output_;
  std::filesystem::path folder_;  // for the files of a launcher on this host, until it has ended
  pid_t owner_;                   // A fork of it must leave that folder alone.
  pid_t process_ = 0;             // 0 once it has ended
};

}  // namespace farspan
