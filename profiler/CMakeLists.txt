find_package(ZLIB REQUIRED)
# The static libarchive adds only the filters that we call. The shared one would bring libxml2 and
# ICU, which are too large for the wheel and the GPU kit to carry.
find_path(ARCHIVE_INCLUDE_DIR archive.h REQUIRED)
foreach(name archive bz2 lzma zstd)
  string(REPLACE archive libarchive.a preferred ${name})
  find_library(${name}_LIBRARY NAMES ${preferred} ${name} REQUIRED)
  list(APPEND unpackers ${${name}_LIBRARY})
endforeach()

rowstow_library(profiler
  SOURCES src/array_header.cpp src/array_source.cpp src/batch_peaks.cpp src/cell_reader.cpp
          src/columns.cpp src/converted_source.cpp src/feature_columns.cpp src/id_tokens.cpp
          src/ids.cpp src/input.cpp src/json_lines_source.cpp src/key_growth.cpp
          src/ordered_trace.cpp
          src/profile_trace.cpp src/profiler.cpp src/record_sorter.cpp src/reuse_counter.cpp
          src/row_table.cpp src/spec_profiler.cpp src/tail_fit.cpp src/text_layout.cpp
          src/text_source.cpp src/trace_files.cpp src/trace_reader.cpp src/trace_words.cpp
          src/window_counter.cpp
  PUBLIC rowstow::spec
  PRIVATE ${unpackers} ZLIB::ZLIB ${ROWSTOW_JSON})
target_include_directories(rowstow_profiler SYSTEM PRIVATE ${ARCHIVE_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
