#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace rowstow::internal {

/// Names the program that Converter starts. By default it is the lines of ROWSTOW_CONVERTER, which
/// the Python package's command sets.
void set_converter_command(std::vector<std::string> words);

/// A child process that reads Parquet and workbooks with pyarrow and openpyxl. Both sides send
/// frames; python/rowstow/_formats/convert.py lists them.
class Converter {
 public:
  /// `file` and `format` are for errors. Throws InputError if there is no such program.
  Converter(std::string file, std::string_view format, std::function<bool()> cancelled = {});
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;
  ~Converter();

  /// Asks about this file from now on.
  void turn_to(std::string file) { file_ = std::move(file); }
  void send(char kind, std::string_view payload);
  /// Returns the frame's kind. A refusal is thrown as an InputError that names the file.
  char receive(std::string& payload);

 private:
  void read_exactly(char* out, std::size_t count);
  [[noreturn]] void fail() const;

  std::string file_;
  std::function<bool()> cancelled_;
  int socket_ = -1;
  pid_t child_ = 0;
};

}  // namespace rowstow::internal
