#pragma once

namespace farspan::test {

// These differ between checkouts, so they have a file of their own, and ccache serves all others.
extern const char* const kDataFolder;  // tests/data
extern const char* const kWorker;      // farspan-worker, or empty in a build without MPI

}  // namespace farspan::test
