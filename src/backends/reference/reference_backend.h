#pragma once

#include <memory>

#include "ops/backend.h"

namespace farspan {

// The definition of every op: scalar, on one thread, summing in double, rounding only to f32.
std::unique_ptr<Backend> make_reference_backend();
// Its packed pages hold float32, whatever their format.
PageRules reference_page_rules();

}  // namespace farspan
