# Made by hwexport. In your project: add_subdirectory(FOLDER), and link to {{ stem }}.
cmake_minimum_required(VERSION 3.16)
project({{ stem }} C)

add_library({{ stem }} STATIC {{ sources | join(" ") }})
target_include_directories({{ stem }} PUBLIC src)
target_compile_features({{ stem }} PUBLIC c_std_99)
set_target_properties({{ stem }} PROPERTIES POSITION_INDEPENDENT_CODE {{ "OFF" if cpu.name == "cortex-m4" else "ON" }})
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  target_compile_options({{ stem }} PRIVATE $<$<NOT:$<CONFIG:Debug>>:{{ optimisation }}>)
endif()
{% if cpu.flags %}

# Without these instructions the same source is plain C, with the same results.
option(HWX_TUNED "Use the instructions that exports are tuned for" ON)
include(CheckCCompilerFlag)
check_c_compiler_flag("-Werror {{ cpu.flags | join(" ") }}" HWX_HAS_{{ cpu.name.upper().replace("-", "_") }})
if(HWX_TUNED AND HWX_HAS_{{ cpu.name.upper().replace("-", "_") }})
  target_compile_options({{ stem }} PRIVATE {{ cpu.flags | join(" ") }})
endif()
{% endif %}

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR AND NOT CMAKE_CROSSCOMPILING)
  foreach(program example self_test)
    add_executable(${program} host/${program}.c)
    target_link_libraries(${program} PRIVATE {{ stem }})
  endforeach()
  enable_testing()
  add_test(NAME self_test COMMAND self_test{{ ' "${CMAKE_CURRENT_SOURCE_DIR}/weights.bin"' if reloadable }})
endif()
