file(GLOB simulator_sources CONFIGURE_DEPENDS simulator/*.cpp)
list(FILTER simulator_sources EXCLUDE REGEX "_test\\.cpp$")
file(GLOB simulator_tests CONFIGURE_DEPENDS simulator/*_test.cpp)
file(GLOB portable_tests CONFIGURE_DEPENDS *.cpp)
list(FILTER cuda_kernels EXCLUDE REGEX "/src/backends/cuda/nvidia/")

# The whole library, with the simulator in place of a GPU: the kernels' own source is compiled as C++.
add_library(farspan_simulated STATIC ${simulator_sources} ${cuda_kernels}
            $<TARGET_OBJECTS:farspan_objects> $<TARGET_OBJECTS:farspan_cuda>)
target_include_directories(farspan_simulated PUBLIC ../.. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(farspan_simulated PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
farspan_use_internals(farspan_simulated)
set_target_properties(farspan_simulated PROPERTIES UNITY_BUILD OFF)
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS $<IF:$<CONFIG:Debug>,-O1,-O2>)
# Position-independent code would otherwise inline no function that has external linkage.
target_compile_options(farspan_simulated PRIVATE -fno-semantic-interposition)
if(FARSPAN_SANITIZE MATCHES address)
  # Sanitizers are for the kernels. These files run at each switch of lanes, or stand in for a library.
  set_source_files_properties(simulator/block.cpp simulator/fiber.cpp simulator/gemm.cpp simulator/hopper.cpp
                              simulator/primitives.cpp simulator/shared_memory.cpp
                              PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all;-U_GLIBCXX_ASSERTIONS")
  # Each switch of lanes calls into ASan, which finds its thread's state faster when it is linked statically.
  target_link_options(farspan_simulated INTERFACE LINKER:--wrap=__asan_poison_memory_region -static-libasan
                      -static-libubsan)
endif()
if(FARSPAN_PYTHON)
  farspan_add_module(_core_simulated farspan_simulated)
  target_sources(_core_simulated PRIVATE python/memory.cpp)
  farspan_link_package(_core_simulated ${PROJECT_BINARY_DIR}/simulated)
endif()

add_library(farspan_portable_tests OBJECT ${portable_tests})
set_target_properties(farspan_portable_tests PROPERTIES UNITY_BUILD OFF)
farspan_use_gtest(farspan_portable_tests)

add_executable(farspan_cuda_tests ${simulator_tests})
farspan_use_gtest(farspan_cuda_tests)
target_link_libraries(farspan_cuda_tests PRIVATE farspan_portable_tests farspan_test_support farspan_simulated)

if(FARSPAN_CUDA)
  # A process for each test would spend a tenth of the time in starting and ending.
  foreach(shard RANGE 22)
    add_test(NAME Simulator.${shard} COMMAND farspan_cuda_tests --gtest_brief=1)
    set_property(TEST Simulator.${shard} PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=23 GTEST_SHARD_INDEX=${shard})
  endforeach()

  # The same tests on a real GPU, without those of the simulator itself.
  add_executable(farspan_gpu_tests nvidia/stand_in.cpp)
  farspan_use_gtest(farspan_gpu_tests)
  target_link_libraries(farspan_gpu_tests PRIVATE farspan_portable_tests farspan_test_support farspan
                        CUDA::cudart_static CUDA::cublasLt)
  foreach(call cudaLaunchKernelExC cublasLtMatmul cudaMemcpyAsync cudaMemsetAsync cudaStreamBeginCapture
               cudaGraphLaunch cudaEventSynchronize cudaStreamSynchronize)
    target_link_options(farspan_gpu_tests PRIVATE LINKER:--wrap=${call})
  endforeach()
endif()

if(FARSPAN_CUDA AND FARSPAN_CUDA_LIMITS)
  function(farspan_test_limit name output)
    add_test(NAME KernelLimits.${name}
             COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -I${PROJECT_SOURCE_DIR}/src ${cuda_options} ${ARGN}
                     -fatbin ${CMAKE_CURRENT_SOURCE_DIR}/nvidia/limits.cu -o ${name}.fatbin)
    set_tests_properties(KernelLimits.${name} PROPERTIES PASS_REGULAR_EXPRESSION ${output})
  endfunction()
  farspan_test_limit(ASpillFails "error *: Registers are spilled" -DREGISTERS)
  farspan_test_limit(LocalMemoryFails "error *: Local memory used" -DLOCAL_MEMORY)
  farspan_test_limit(TooMuchSharedMemoryFails "static assertion failed" -DSHARED_MEMORY)
  farspan_test_limit(TooManyThreadsForOneArchitectureFail "error *: Value of threads per SM" -DTHREADS)
  farspan_test_limit(AKernelWithinThemPasses "for 'sm_86'" -Xptxas=-v)
  set_tests_properties(KernelLimits.AKernelWithinThemPasses PROPERTIES FAIL_REGULAR_EXPRESSION "error|fatal")
endif()
