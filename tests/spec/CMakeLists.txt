rowstow_test(spec SOURCES placement_test.cpp reading_test.cpp settings_test.cpp sheet_test.cpp stated_test.cpp
                          table_settings_test.cpp zipf_test.cpp
             LIBRARIES nlohmann_json::nlohmann_json)
