# farspan_cuda: the kernels (*.cu), and the host code that checks their arguments and launches them (*.cpp).
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # sm_86 and sm_89 run sm_80's code, and later GPUs compile its PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(FATAL_ERROR "FARSPAN_CUDA needs nvcc 12 or later, which was not found. Put it on PATH, or set CUDACXX.")
endif()
enable_language(CUDA)

file(GLOB cuda_kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/cuda/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/cuda/*.cpp)

add_library(farspan_cuda_kernels OBJECT ${cuda_kernels})
target_include_directories(farspan_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR}/src)
# CMake 3.22 cannot ask nvcc for C++20.
set_target_properties(farspan_cuda_kernels PROPERTIES CUDA_STANDARD 17)
# The same-bits rule: every fused multiply-add is written out.
target_compile_options(farspan_cuda_kernels PRIVATE --fmad=false)
if(FARSPAN_TESTS)
  # Not for users, whose nvcc may allocate registers otherwise.
  target_compile_options(farspan_cuda_kernels PRIVATE --Werror=all-warnings
                         -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()

add_library(farspan_cuda STATIC ${cuda_host_sources} $<TARGET_OBJECTS:farspan_cuda_kernels>)
target_include_directories(farspan_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include)
farspan_use_internals(farspan_cuda)
find_package(CUDAToolkit 12 REQUIRED)
target_link_libraries(farspan_cuda PRIVATE CUDA::cudart_static)
