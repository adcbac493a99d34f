# Errors, text and files. Users include the errors with the spec, as rowstow/spec/error.hpp.
rowstow_library(base SOURCES src/files.cpp src/text.cpp)
