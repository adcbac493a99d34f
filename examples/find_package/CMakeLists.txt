# A project of its own: build it against an installed rowstow, with -DCMAKE_PREFIX_PATH=PREFIX.
cmake_minimum_required(VERSION 3.22)
project(rowstow_example LANGUAGES CXX)

find_package(rowstow REQUIRED)

add_executable(plan_for_rank plan_for_rank.cpp)
target_link_libraries(plan_for_rank PRIVATE rowstow::planner)
