#pragma once

namespace rowstow::runtime {

/// A library that is loaded when first used, so that programs start without it. It stays loaded.
class SharedLibrary {
 public:
  enum class Symbols { kPrivate, kGlobal };

  /// Takes the process's own copy if it has one. Throws EnvironmentError, with `hint`.
  SharedLibrary(const char* soname, Symbols symbols, const char* hint);

  /// Throws EnvironmentError if there is none.
  void* find(const char* symbol) const;

 private:
  const char *soname_, *hint_;
  void* handle_;
};

}  // namespace rowstow::runtime

/// The address of `name` in `library`, with the type that its header declares. It is found once.
#define ROWSTOW_LOADED(library, name)                    \
  ([] {                                                  \
    static void* const address = (library).find(#name);  \
    return reinterpret_cast<decltype(&(name))>(address); \
  }())
