cmake_minimum_required(VERSION 3.20)
project(jax_attn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], jaxlib.__version__, sep=';', end='')"
  OUTPUT_VARIABLE JAXLIB COMMAND_ERROR_IS_FATAL ANY)
list(GET JAXLIB 0 JAXLIB_DIR)
list(GET JAXLIB 1 JAXLIB_VERSION)
include_directories(SYSTEM "${JAXLIB_DIR}/include")
include_directories(csrc)

pybind11_add_module(_native NO_EXTRAS csrc/module.cc)
# Parsing the headers of pybind11 and XLA is most of the work, so these sources are compiled as one.
set_target_properties(_native PROPERTIES UNITY_BUILD ON)
target_compile_definitions(_native PRIVATE JAXLIB_VERSION="${JAXLIB_VERSION}")
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/cuda)
install(TARGETS _native LIBRARY DESTINATION jax_attn)
