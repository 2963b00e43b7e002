#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "platform/process.h"

namespace farspan {

// The mpirun or srun that runs the ranks, and ends them all if one dies. One thread at a time may call in.
class Launcher {
 public:
  // Runs `COMMAND -n RANKS farspan-worker SOCKET`. With no command, mpirun starts them on this host.
  Launcher(std::span<const std::string> command, int64_t ranks, const std::string& socket);

  bool is_running() { return process_.is_running(); }
  // Returns when it has ended, by itself within `timeout`, or else by a signal.
  void stop(std::chrono::milliseconds timeout);
  // Returns the last lines that the launcher and the ranks have printed.
  std::string last_output() const;

 private:
  // Holds the files of a launcher on this host until that has ended. A fork leaves it alone.
  struct Folder {
    ~Folder();
    void remove();

    std::filesystem::path path;
    OwnerProcess owner;
  };

  Folder folder_;
  ChildProcess process_;
};

}  // namespace farspan
