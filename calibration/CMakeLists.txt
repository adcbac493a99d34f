# For the command and the tests. It is not installed.
add_library(rowstow_calibration STATIC src/calibrate.cpp src/fit.cpp src/trials.cpp)
add_library(rowstow::calibration ALIAS rowstow_calibration)
target_include_directories(rowstow_calibration PUBLIC include)
target_link_libraries(rowstow_calibration PUBLIC rowstow::driver rowstow::planner
                                          PRIVATE fmt::fmt Eigen3::Eigen)
rowstow_compile_options(rowstow_calibration)
