# Errors, text and files. Users include the errors with the spec, as rowstow/spec/error.hpp.
rowstow_library(base SOURCES src/converter.cpp src/files.cpp src/text.cpp)
