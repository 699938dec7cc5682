# Builds the native CPU back end. Without the tools for that the package still installs, and runs on PyTorch alone.
cmake_minimum_required(VERSION 3.18...3.31)
project(sfumato LANGUAGES NONE)

option(SFUMATO_REQUIRE_NATIVE "Fail if the extension cannot be built" OFF)
option(SFUMATO_SANITIZE "Build with ASan and UBSan" OFF)
option(SFUMATO_EMULATE "Emulate AVX-512 and AVX-VNNI with SIMDe, to test their kernels on any x86 with AVX2" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND)
  set(level WARNING)
  if(SFUMATO_REQUIRE_NATIVE)
    set(level FATAL_ERROR)
  endif()
  message(${level} "No C++ compiler, or no Python headers: the native CPU back end cannot be built.")
  return()
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp csrc/matrix.cpp csrc/processor.cpp csrc/threads.cpp csrc/kernels/portable.cpp
  csrc/ops/attention.cpp csrc/ops/expect.cpp csrc/ops/norms.cpp csrc/ops/predict.cpp csrc/ops/matmul.cpp)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(NOT MSVC)
  # The kernels rely on NaN and on the order of their sums, whatever CXXFLAGS says.
  target_compile_options(_native PRIVATE -Wall -Wextra -fno-fast-math -fno-math-errno)
endif()

# Each instruction set is one file, compiled with its own flags and chosen at run time.
function(add_kernels name flags msvc_flags)
  target_sources(_native PRIVATE csrc/kernels/${name}.cpp)
  if(MSVC)
    set(flags "${msvc_flags}")
  endif()
  set_source_files_properties(csrc/kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
endfunction()

# Asks the compiler rather than the host, which is right when cross-compiling too.
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#if defined(__x86_64__) || defined(_M_X64)\nint main() {}\n#endif" SFUMATO_X86)
check_cxx_source_compiles("#ifdef __aarch64__\nint main() {}\n#endif" SFUMATO_ARM)
if(SFUMATO_X86)
  target_compile_definitions(_native PRIVATE SFUMATO_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 "${avx2}" /arch:AVX2)
  if(SFUMATO_EMULATE)
    target_compile_definitions(_native PRIVATE SFUMATO_EMULATED SFUMATO_CHECKED)
    add_kernels(avx512 "${avx2};-Wno-psabi;-fno-tree-sra" /arch:AVX2)  # GCC 12 crashes in that pass
    add_kernels(avxvnni "${avx2};-Wno-psabi" /arch:AVX2)
  else()
    # GCC 12 warns about its own AVX-512 header.
    add_kernels(avx512 "${avx2};-mavx512f;-mavx512bw;-mavx512vnni;-Wno-uninitialized" /arch:AVX512)
    check_cxx_compiler_flag(-mavxvnni SFUMATO_AVXVNNI)  # from GCC 11 and Clang 12 on
    if(SFUMATO_AVXVNNI)
      target_compile_definitions(_native PRIVATE SFUMATO_AVXVNNI)
      add_kernels(avxvnni "${avx2};-mavxvnni" /arch:AVX2)
    endif()
  endif()
elseif(SFUMATO_ARM)
  target_compile_definitions(_native PRIVATE SFUMATO_ARM)
  add_kernels(neon -march=armv8.2-a+dotprod "")
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm SFUMATO_I8MM)
  if(SFUMATO_I8MM AND NOT APPLE)
    target_compile_definitions(_native PRIVATE SFUMATO_I8MM)
    add_kernels(i8mm -march=armv8.2-a+dotprod+i8mm "")
  endif()
endif()

if(SFUMATO_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_definitions(_native PRIVATE SFUMATO_CHECKED)
  target_compile_options(_native PRIVATE ${sanitizers})
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION sfumato/ops/cpu)
