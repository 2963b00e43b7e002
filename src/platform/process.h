#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

namespace farspan {

// Remembers the process that made it, so that an object can tell when a fork has inherited it.
class OwnerProcess {
 public:
  bool is_current() const { return getpid() == id_; }

 private:
  pid_t id_ = getpid();
};

// Runs a program in a Unix process group of its own, so that it outlives a Ctrl-C that this process handles.
// Its input is empty, and its output is kept in memory. One thread at a time may call in.
class ChildProcess {
 public:
  ChildProcess();
  ~ChildProcess() { stop({}); }
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  // Looks up arguments[0] in PATH. `environment` holds "NAME=VALUE" entries. Returns why it could not start.
  std::error_code start(std::vector<std::string> arguments, std::vector<std::string> environment);
  bool is_running();
  // Returns when the child has ended, by itself within `timeout`, or else by a signal to its group.
  void stop(std::chrono::milliseconds timeout);
  // Returns at most the last `bytes` bytes of what it has printed.
  std::string last_output(int64_t bytes) const;

 private:
  bool ends_within(std::chrono::milliseconds timeout);

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> output_;
  pid_t id_ = 0;  // This is 0 unless the child is running.
};

// Returns this process's environment as "NAME=VALUE" entries.
std::vector<std::string> current_environment();

// Returns the folder of the program or shared library that holds Farspan's code, or an empty path.
std::filesystem::path library_folder();

// Makes a new folder that only this user can enter, in a file system that lies in memory if there is one.
std::filesystem::path make_memory_folder();

}  // namespace farspan
