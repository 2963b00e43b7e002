# One program per source file, named bench_<file>.
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source ${programs})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE farspan Threads::Threads)
  farspan_use_internals(bench_${name})
endforeach()
