#pragma once

// What a plan knows of the machine, as plain data, and the functions that ask the real one.

#include <string>

#include "farspan/engine.h"

namespace farspan {

// The instruction set that FARSPAN_ISA names, which may be "reference", or else the fastest that runs here.
std::string chosen_instruction_set();

// Refuses all that can be refused without opening the model: bad options, and those that this machine or this
// build cannot serve.
void check_options(const EngineOptions& options);

}  // namespace farspan
