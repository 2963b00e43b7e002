function(farspan_missing what apt_package)
  message(FATAL_ERROR "Farspan needs ${what}, which was not found. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${apt_package}\n")
endfunction()

# find_package, naming the Debian package if it fails. Further arguments go to find_package.
macro(farspan_find package apt_package)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    farspan_missing(${package} ${apt_package})
  endif()
endmacro()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  farspan_missing("GCC 12 or later (choose it with CXX=g++-12)" g++-12)
endif()
find_package(Threads REQUIRED)
farspan_find(fmt libfmt-dev 8)
farspan_find(nlohmann_json nlohmann-json3-dev 3.10)

find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  farspan_missing(xxHash libxxhash-dev)
endif()
