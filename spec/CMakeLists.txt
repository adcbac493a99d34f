file(GLOB presets CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/hardware/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${presets})
foreach(preset IN LISTS presets)
  cmake_path(GET preset STEM name)
  file(READ ${preset} json)
  string(APPEND PRESET_ENTRIES "\n{\"${name}\", R\"json(${json})json\"},")
endforeach()
configure_file(src/presets.cpp.in presets.cpp @ONLY)

rowstow_library(spec
  SOURCES
    ${CMAKE_CURRENT_BINARY_DIR}/presets.cpp
    src/capacity.cpp
    src/json.cpp
    src/json_node.cpp
    src/layout.cpp
    src/placement_check.cpp
    src/plan.cpp
    src/plan_io.cpp
    src/plan_keys.cpp
    src/read_optimizer.cpp
    src/read_spec.cpp
    src/read_tables.cpp
    src/read_topology.cpp
    src/records.cpp
    src/settings.cpp
    src/sharding_rules.cpp
    src/simplify_curve.cpp
    src/spec.cpp
    src/spec_files.cpp
    src/split.cpp
    src/spreadsheet_numbers.cpp
    src/sheet_headings.cpp
    src/sheet_totals.cpp
    src/stated_spec.cpp
    src/table_sheet.cpp
    src/units.cpp
    src/validate.cpp
    src/validate_tables.cpp
    src/write_spec.cpp
    src/zipf.cpp
  PUBLIC rowstow::base
  PRIVATE ${ROWSTOW_JSON})
