rowstow_library(report
  SOURCES
    src/analysis_text.cpp
    src/answer_sections.cpp
    src/answer_text.cpp
    src/cache_charts.cpp
    src/chart.cpp
    src/format.cpp
    src/json.cpp
    src/page.cpp
    src/pareto_chart.cpp
    src/placement_map.cpp
    src/plan_page.cpp
    src/plan_text.cpp
    src/rank_charts.cpp
    src/sheets.cpp
    src/study_page.cpp
    src/study_text.cpp
    src/summary_text.cpp
    src/text_table.cpp
  PUBLIC rowstow::planner
  PRIVATE ${ROWSTOW_JSON})

# It is not installed, since the driver is not.
add_library(rowstow_report_measured STATIC measured/src/profile.cpp measured/src/run.cpp)
add_library(rowstow::report_measured ALIAS rowstow_report_measured)
target_include_directories(rowstow_report_measured PUBLIC measured/include)
target_link_libraries(rowstow_report_measured PUBLIC rowstow::report rowstow::driver
                                              PRIVATE fmt::fmt ${ROWSTOW_JSON})
rowstow_compile_options(rowstow_report_measured)
