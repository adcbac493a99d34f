find_package(ZLIB REQUIRED)
find_package(Iconv REQUIRED)

rowstow_library(profiler
  SOURCES src/array_header.cpp src/array_source.cpp src/columns.cpp src/feature_columns.cpp
          src/ids.cpp src/input.cpp
          src/profile_spec.cpp src/profile_trace.cpp src/profiler.cpp src/id_tokens.cpp
          src/reuse_counter.cpp src/row_table.cpp src/text_layout.cpp src/text_source.cpp
          src/trace_reader.cpp
  PUBLIC rowstow::spec
  PRIVATE ZLIB::ZLIB ${Iconv_LIBRARIES})
target_include_directories(rowstow_profiler SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
