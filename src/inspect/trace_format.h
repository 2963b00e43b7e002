#pragma once

// The names in a trace beside its taps; docs/inspecting.md describes them.

namespace farspan {

constexpr const char* kTraceFormat = "farspan-trace";
constexpr const char* kVectorsFormat = "farspan-vectors";
constexpr int kTraceVersion = 1;
// The layers that have linear attention, with commas between. This key of the metadata is
// absent if none has.
constexpr const char* kTraceLinearLayers = "linear_layers";

// i32 [T], a row for each token.
constexpr const char* kTraceTokens = "token_ids";
constexpr const char* kTracePositions = "positions";
constexpr const char* kTraceRequests = "requests";
// This prefix and a tap's name list the tokens that the tap's rows belong to, if not all.
constexpr const char* kTraceRowsPrefix = "rows.";

}  // namespace farspan
