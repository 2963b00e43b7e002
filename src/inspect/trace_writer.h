#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "farspan/engine.h"
#include "inspect/safetensors_writer.h"
#include "models/model.h"
#include "platform/output_file.h"

namespace farspan {

// Every token passes this tap, whichever taps are recorded.
constexpr const char* kFirstTap = "layers.0.x_input";

// Refuses a pattern that names a tap which a trace cannot hold.
void require_traceable(std::string_view pattern);

struct TraceFacts {
  TraceFacts(const ModelSpec& spec, std::string coarsest, int64_t start = 0);

  std::string model_type;
  int64_t heads = 0;
  std::vector<std::string> linear_layers;
  std::string precision;
  int64_t start_position = 0;
};

// Turns taps, as steps give them, into a file that has each tap in one piece, by request and position. Their
// sizes are known only at the end, so rows wait in a spool on the same disk. A row that comes again replaces
// the first. Thread-safe.
class TraceWriter {
 public:
  TraceWriter(const std::filesystem::path& path, TraceFacts facts);

  // Call this with kFirstTap, before any `add` of the same step.
  void add_tokens(const Tap& tap);
  void add(const Tap& tap);
  // What is added later is dropped.
  void close();

 private:
  // The rows of one request lie at evenly spaced positions.
  struct Span {
    int64_t first = 0;
    int64_t last = 0;
    int64_t rows = 0;
    int64_t start = 0;  // its first row in the file, once that is known

    int64_t stride() const { return rows > 1 ? (last - first) / (rows - 1) : 1; }
  };
  struct Stream {
    std::string name;
    DType dtype = DType::f32;
    Shape shape;
    std::map<RequestId, Span> spans{};
  };
  struct Sequence {
    int64_t first = 0;
    std::vector<Token> tokens{};
    int64_t start = 0;
  };
  // The header that precedes its rows in the spool.
  struct Record {
    int64_t stream;
    RequestId request;
    int64_t position;
    int64_t bytes;
  };

  void add_rows(int64_t stream, const Tap& tap, int64_t begin, int64_t end);
  std::map<std::string, std::vector<int32_t>> number_rows();
  void unspool(const std::map<std::string, int64_t>& offsets);

  std::mutex mutex_;
  TraceFacts facts_;
  OutputFile file_;
  OutputFile spool_;
  int64_t spooled_ = 0;
  std::vector<Stream> streams_;
  std::map<std::string, int64_t, std::less<>> stream_named_;
  std::map<RequestId, Sequence> sequences_;
  bool closed_ = false;
};

}  // namespace farspan
