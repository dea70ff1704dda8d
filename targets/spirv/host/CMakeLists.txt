# The C host of a hwexport export. In your own project:
#
#     add_subdirectory(EXPORT/host hwexport)
#     target_link_libraries(app PRIVATE hwexport::host)
#     hwexport_embed(app EXPORT read_model)  # optional: compiles the export into the program
cmake_minimum_required(VERSION 3.16)
project(hwexport_host C)

if(NOT TARGET hwexport_host) # one host serves all of a program's exports
    find_package(Vulkan REQUIRED)
    add_library(hwexport_host STATIC hwexport.c)
    add_library(hwexport::host ALIAS hwexport_host)
    set_target_properties(hwexport_host PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_compile_features(hwexport_host PRIVATE c_std_99)
    target_include_directories(hwexport_host PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
    target_link_libraries(hwexport_host PUBLIC Vulkan::Vulkan $<$<BOOL:${UNIX}>:m>)
endif()

# Adds the C function `reader` to the target. It is a hwexport_reader for the export in `folder`.
function(hwexport_embed target folder reader)
    get_filename_component(folder "${folder}" ABSOLUTE)
    file(GLOB kernels RELATIVE "${folder}" "${folder}/kernels/*")
    set(source "${CMAKE_CURRENT_BINARY_DIR}/${target}_${reader}.c")
    set(linkage "")
    if(NOT CMAKE_C_COMPILER_LOADED) # the caller's project has only C++
        string(APPEND source "pp")
        set(linkage "extern \"C\" ")
    endif()
    set(cases "")
    set(number 0)
    file(WRITE "${source}.new" "#include <string.h>\n")
    foreach(name manifest.json ${kernels})
        math(EXPR number "${number} + 1")
        file(READ "${folder}/${name}" bytes HEX)
        string(REGEX REPLACE "(................................)" "\\1\n" bytes "${bytes}")
        string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${bytes}")
        file(APPEND "${source}.new" "static const unsigned char f${number}[] = {\n${bytes}};\n")
        string(APPEND cases
               "    if (!strcmp(name, \"${name}\")) return *size = sizeof f${number}, f${number};\n")
    endforeach()
    file(APPEND "${source}.new"
         "${linkage}const void *${reader}(void *user, const char *name, size_t *size) {\n"
         "    (void)user;\n${cases}    return NULL;\n}\n")
    configure_file("${source}.new" "${source}" COPYONLY) # keeps the date if nothing changed
    # The manifest has the checksum of every other file.
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${folder}/manifest.json")
    target_sources(${target} PRIVATE "${source}")
endfunction()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(example example.c)
    add_executable(camera examples/camera.c)
    target_link_libraries(example PRIVATE hwexport::host)
    target_link_libraries(camera PRIVATE hwexport::host)
endif()
