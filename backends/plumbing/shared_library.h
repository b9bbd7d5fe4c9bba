#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>

namespace plumbing {

// A library that the machine may lack. It stays loaded, as NVIDIA's register handlers for the process's exit.
class SharedLibrary {
 public:
  explicit SharedLibrary(std::initializer_list<std::string> candidates) {
    for (const std::string& name : candidates) {
      if (handle_ == nullptr) handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    }
  }

  // Null if the library or the function is missing.
  template <class Function>
  Function* find(const char* name) const {
    return handle_ != nullptr ? reinterpret_cast<Function*>(dlsym(handle_, name)) : nullptr;
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace plumbing
