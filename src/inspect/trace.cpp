#include "farspan/trace.h"

#include <utility>

#include "engine/engine_access.h"
#include "inspect/trace_writer.h"

namespace farspan {

Trace::Trace(Engine& engine, const std::filesystem::path& path, std::string_view pattern) : engine_(engine) {
  require_traceable(pattern);
  engine.taps(pattern);
  const Service& service = EngineAccess::service_of(engine);
  writer_ = std::make_shared<TraceWriter>(path, TraceFacts(service.spec(), service.precision()));
  hooks_.push_back(engine.add_hook(kFirstTap, [writer = writer_](const Tap& tap) {
    writer->add_tokens(tap);
    return false;
  }));
  hooks_.push_back(engine.add_hook(pattern, [writer = writer_](const Tap& tap) {
    writer->add(tap);
    return false;
  }));
}

Trace::~Trace() { stop(); }

void Trace::close() {
  stop();
  if (const std::shared_ptr<TraceWriter> writer = std::exchange(writer_, nullptr)) writer->close();
}

void Trace::stop() {
  for (; !hooks_.empty(); hooks_.pop_back()) engine_.remove_hook(hooks_.back());
}

}  // namespace farspan
