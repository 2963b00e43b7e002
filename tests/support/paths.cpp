#include "support/paths.h"

namespace farspan::test {

const char* const kDataFolder = FARSPAN_TEST_DATA;
const char* const kWorker = FARSPAN_WORKER;

}  // namespace farspan::test
