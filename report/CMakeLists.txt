rowstow_library(report
  SOURCES
    src/analysis_text.cpp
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
    src/sentences.cpp
    src/sheets.cpp
    src/study_page.cpp
    src/study_text.cpp
    src/text_table.cpp
  PUBLIC rowstow::planner
  PRIVATE ${ROWSTOW_JSON})
