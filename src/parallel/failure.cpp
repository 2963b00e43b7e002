#include "parallel/failure.h"

#include <filesystem>
#include <new>
#include <stdexcept>

#include "cache/lower_tiers.h"
#include "farspan/error.h"
#include "ops/device.h"

namespace farspan {

RankFailure RankFailure::of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::invalid_argument& error) {
    return {Kind::bad_argument, error.what()};
  } catch (const FileError& error) {
    return {Kind::file, error.what()};
  } catch (const std::filesystem::filesystem_error& error) {
    return {Kind::file, error.what()};
  } catch (const std::bad_alloc& error) {
    return {Kind::memory, error.what()};
  } catch (const PagesLost& loss) {
    return {Kind::pages_lost, {}, loss.pages};
  } catch (const NoRoom& error) {
    return {Kind::no_room, error.what()};
  } catch (const std::exception& error) {
    return {Kind::other, error.what()};
  } catch (...) {
    return {Kind::other, "an exception of an unknown type"};
  }
}

void RankFailure::raise() const {
  switch (kind) {
    case Kind::bad_argument:
      throw std::invalid_argument(message);
    case Kind::file:
      throw FileError(message);
    case Kind::memory:
      throw OutOfDeviceMemory(message);  // This is the std::bad_alloc that has a message.
    case Kind::pages_lost:
      throw PagesLost(pages);
    case Kind::no_room:
      throw NoRoom(message);
    default:
      throw std::runtime_error(message);
  }
}

}  // namespace farspan
