# Builds the same sources into one library for each instruction set. Separate libraries cannot share an
# inline function by accident, which would run one build's instructions on another build's processor.
cmake_minimum_required(VERSION 3.20)
project(hmc_cpu LANGUAGES NONE)

option(HMC_SANITIZE "Build the libraries with AddressSanitizer" OFF)
option(HMC_PORTABLE_ONLY "Build only the portable library, to check packaging quickly" OFF)
set(HMC_UNOPTIMIZED "" CACHE STRING "A pattern for the builds that only have to compile")
set(destination hmc_kernels/_backends/cpu)

# Without a usable compiler the package still installs. The note tells `hmc-hf doctor` why.
macro(install_without_kernels reason)
  if(HMC_SANITIZE)
    message(FATAL_ERROR "${reason}")
  endif()
  message(WARNING "hmc_hf will run on its reference backend: ${reason}")
  file(WRITE ${CMAKE_BINARY_DIR}/not_built.txt "${reason}")
  install(FILES ${CMAKE_BINARY_DIR}/not_built.txt DESTINATION ${destination})
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # look again next time
  install_without_kernels("no working C++ compiler was found at install time")
endif()
enable_language(CXX)
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  install_without_kernels(
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} on ${CMAKE_SYSTEM_NAME} cannot build the kernels")
endif()
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  install_without_kernels("the C++ compiler had no OpenMP at install time")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
configure_file(api.h api.h COPYONLY)
install(FILES api.h DESTINATION ${destination})
file(GLOB sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp)

set(builds portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT HMC_PORTABLE_ONLY)
  list(APPEND builds avx2 avx512 avx512_bf16)
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  set(flags_avx512_bf16 ${flags_avx512} -mavx512bf16)
endif()

foreach(build IN LISTS builds)
  set(target hmc_cpu_${build})
  add_library(${target} MODULE ${sources})
  if(HMC_SANITIZE)
    target_compile_definitions(${target} PRIVATE HMC_SANITIZE)
    # Instrumented code compiles four times as fast at -Og as at -O1.
    target_compile_options(${target} PRIVATE -Og -g1 -fsanitize=address -fno-omit-frame-pointer)
    target_link_options(${target} PRIVATE -fsanitize=address)
  elseif(HMC_UNOPTIMIZED AND build MATCHES "${HMC_UNOPTIMIZED}")
    target_compile_options(${target} PRIVATE -O0 -w)  # branches that are never taken would warn
  else()
    # The loops are unrolled by hand, so -O3 takes twice as long to compile and runs no faster.
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O2>)
  endif()
  set_target_properties(${target} PROPERTIES PREFIX "lib" SUFFIX ".so")
  target_include_directories(${target} PRIVATE .)
  target_compile_options(${target} PRIVATE ${flags_${build}}
    -Wall -Wno-maybe-uninitialized -Wno-uninitialized -Wno-unknown-warning-option
    -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
  # Parsing these headers takes longer than compiling many of the sources.
  target_precompile_headers(${target} PRIVATE <atomic> <cmath> <stdexcept> <string> <thread> <vector> core/simd.h)
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS ${target} DESTINATION ${destination})
endforeach()
