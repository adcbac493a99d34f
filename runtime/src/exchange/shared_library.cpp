#include "exchange/shared_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {

SharedLibrary::SharedLibrary(const char* soname, Symbols symbols, const char* hint)
    : soname_(soname),
      hint_(hint),
      handle_(dlopen(soname, RTLD_NOW | (symbols == Symbols::kGlobal ? RTLD_GLOBAL : RTLD_LOCAL))) {
  if (handle_ == nullptr) throw EnvironmentError(fmt::format("cannot load {}", dlerror()), hint);
  // A program that links the library may hold the live copy of its variables.
  if (symbols == Symbols::kGlobal) handle_ = RTLD_DEFAULT;
}

void* SharedLibrary::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr)
    throw EnvironmentError(fmt::format("{} has no {}", soname_, symbol), hint_);
  return address;
}

}  // namespace rowstow::runtime
