#pragma once

// The names in a trace beside its taps; docs/inspecting.md describes them.

namespace farspan {

constexpr const char* kTraceFormat = "farspan-trace";
constexpr const char* kVectorsFormat = "farspan-vectors";
constexpr int kTraceVersion = 1;
// In the metadata, the layers with linear attention, with commas between. It is absent if there are none.
constexpr const char* kTraceLinearLayers = "linear_layers";

// i32 [T], a row for each token.
constexpr const char* kTraceTokens = "token_ids";
constexpr const char* kTracePositions = "positions";
constexpr const char* kTraceRequests = "requests";
// This prefix and a tap's name list the tokens that the tap's rows belong to, if not all.
constexpr const char* kTraceRowsPrefix = "rows.";

}  // namespace farspan
